"""Tiny models, and short runs on made-up batches, which give the same result on any estimator."""

import contextlib
import dataclasses
from typing import Any

import ipu_t5
from ipu_t5.checkpoints.weights import random_network
from ipu_t5.core.batch import Batch
from ipu_t5.core.meta_tensors import value_of
from ipu_t5.estimators.interface import TrainerState
from ipu_t5.models.lora_adapters import with_lora
from ipu_t5.models.resizing import with_new_token_embeddings
from ipu_t5.training.loop import run_loop
from tests import tiny
from tests.estimators.ipu import runs

# Few of these divide by 4, and the feed-forward's 9 rows leave the fourth shard empty.
_SIZES = {"vocab_size": 190, "d_model": 30, "d_kv": 6, "d_ff": 9, "num_heads": 3, "num_layers": 2, "dropout_rate": 0.0}
TIED = ipu_t5.Architecture(**_SIZES)
UNTIED = ipu_t5.Architecture(**_SIZES, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
UMT5 = dataclasses.replace(UNTIED, model_type="umt5", decoder_start_token_id=4)
CAE = ipu_t5.Architecture(**_SIZES, cut_cross_attention=True, attribute_embeddings=3)
ADAFACTOR = ipu_t5.Adafactor(min_dim_size_to_factor=9)


def batch(step):
    """At step 1 one row has nearly all the tokens, and at step 2 there are more rows than usual."""
    if step == 1:
        return Batch([[tiny.example(12, 8)], [tiny.example(2, 1)]])
    return runs.batch(step, rows=11 if step == 2 else 6)


def model(folder, name, estimator, **settings):
    from tests import attribute_tasks

    attribute_tasks.register("moods", {"calm": 90, "loud": 120})
    ipu_t5.add_task("words", {"train": tiny.pairs(200), "validation": tiny.pairs(7, seed=1)})
    settings = {"optimizer": ADAFACTOR, "learning_rate_schedule": 0.02, "pack": True, "batch_size": 3, **settings}
    return tiny.model(folder / name, folder / "pieces", UNTIED, estimator=estimator, **settings)


def spread_over(**layout):
    return ipu_t5.DistributedEstimator(device="cpu", precision="float32", **layout)


@dataclasses.dataclass
class Case:
    layout: dict
    architecture: Any = TIED
    optimizer: Any = ADAFACTOR
    variable_filter: Any = None
    precision: str = "float32"
    then: Any = None  # The layout that takes over halfway, with the optimizer's state.
    defer: bool = True
    lora: Any = None
    new_ids: Any = None

    def distributed(self):
        layouts = [self.layout, self.then] if self.then else [self.layout]
        estimators = [ipu_t5.DistributedEstimator(device="cpu", precision=self.precision, **each) for each in layouts]
        return self._run(estimators, self.defer)

    def alone(self):
        return self._run([ipu_t5.TorchEstimator("cpu", self.precision)], defer=False)

    def _run(self, estimators, defer):
        network, saved, losses = with_lora(random_network(self.architecture, 0, defer), self.lora), None, []
        network = with_new_token_embeddings(network, self.new_ids, unknown_id=2, seed=0) if self.new_ids else network
        for estimator, steps in zip(estimators, [range(2), range(2, 4)] if len(estimators) > 1 else [range(4)]):
            workload = runs.workload(network, variable_filter=self.variable_filter)
            with contextlib.closing(estimator.trainer(workload, self.optimizer, 0, saved)) as trainer:
                losses += runs.losses(run_loop(trainer, map(batch, steps), _rate, steps.start, steps.stop))
                state = trainer.state()
                saved = TrainerState(state.settings, _values(state.tensors.items()))
                weights = _values(network.named_parameters())
        return {"losses": losses, "weights": weights, "slots": saved.tensors, "scale": saved.settings["loss_scale"]}


def _rate(step, _):
    return 0.02 / (step + 1)


def _values(tensors):
    return {name: value_of(tensor).clone() for name, tensor in tensors}
