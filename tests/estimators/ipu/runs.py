"""Training runs on made-up batches, without Tasks or checkpoints."""

import contextlib
import dataclasses
import random

import torch

import ipu_t5
from ipu_t5.core.batch import Batch
from ipu_t5.core.lengths import BatchShape, Lengths
from ipu_t5.models.t5 import T5
from ipu_t5.training.loop import run_loop
from ipu_t5.training.objective import T5Workload
from tests import tiny

LENGTHS = Lengths(12, 8)
ADAMW = ipu_t5.AdamW(eps=1e-4, weight_decay=0.1)  # A tiny eps would blow rounding errors up to whole steps.


def cpu():
    return ipu_t5.TorchEstimator("cpu", "float32")


def ipu(precision="auto", target="hardware", micro_batch_size=None, inference_batch_size=2, **config):
    return ipu_t5.IPUEstimator(
        ipu_t5.IPUConfig(**config), None, precision, target, micro_batch_size, inference_batch_size
    )


def network(architecture=tiny.T5_1_0, dropout_rate=0.0, seed=0):
    return T5.random(architecture.with_dropout(dropout_rate), seed)


def workload(model, batch_size=6, lengths=LENGTHS, variable_filter=None, objective=None):
    objective = objective or ipu_t5.Objective(label_smoothing=0.1)
    return T5Workload(model, objective, BatchShape(batch_size, lengths._asdict(), True), variable_filter)


def batch(step, rows=6):
    """Packed rows with very different numbers of tokens."""
    draw = random.Random(step).randint
    made = [[tiny.example(draw(2, 6), draw(1, 4), step + row) for _ in range(draw(1, 2))] for row in range(rows)]
    return Batch([[dataclasses.replace(example, attribute=draw(0, 2)) for example in row] for row in made])


def train(estimator, model, steps, optimizer=ADAMW, schedule=lambda step, _: 0.01 / (step + 1), saved=None, **options):
    """Makes the steps in the range `steps`. Returns their records, and the trainer's state."""
    with contextlib.closing(estimator.trainer(workload(model, **options), optimizer, 0, saved)) as trainer:
        records = run_loop(trainer, map(batch, steps), schedule, steps.start, steps.stop)
        return records, trainer.state()


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def losses(records):
    return [record["loss"] for record in records]
