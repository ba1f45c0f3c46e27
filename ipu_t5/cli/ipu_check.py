"""`ipu-t5 ipu-check`: runs a tiny model through the Poplar SDK, and compares it with the CPU."""

from __future__ import annotations

import argparse
import contextlib
import copy
import os
import platform
import traceback
from typing import Callable, Iterator, Sequence

import numpy as np
import torch

from ipu_t5.config.gin_internals import using_bindings
from ipu_t5.core import __version__
from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchShape
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.estimators.interface import Estimator, TrainerState
from ipu_t5.estimators.ipu.config import IPUConfig
from ipu_t5.estimators.ipu.estimator import IPUEstimator
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.models.architecture import Architecture
from ipu_t5.models.t5 import T5
from ipu_t5.optim.optimizers import AdamW
from ipu_t5.training.objective import Objective, T5Workload

_ARCHITECTURE = Architecture(vocab_size=128, d_model=32, d_kv=8, d_ff=64, num_heads=4, num_layers=2, dropout_rate=0)
_EOS_ID = Architecture().eos_token_id
_TEXTS = ("ipu", "poplar", "tile", "pipeline", "stage", "shard", "colossus", "bow")  # The task is to reverse them.
_BATCH_SHAPE = BatchShape(len(_TEXTS), {"inputs": 12, "targets": 12}, pack=False)
_RATES = (0.01, 0.003, 0.02)  # Uneven, so that a rate which never reaches the device shows.
_MAX_GRAD_NORM = 0.2  # It brings most gradients below AdamW's eps, where their size shows in the update.
_TOLERANCES = {"float32": (1e-3, 1e-2), "float16": (2e-2, 2e-1)}  # For losses and scores, and for the update.
_LAYERS_PER_IPU = {1: [4], 2: [2, 2], 4: [1, 1, 1, 1]}


def run_check(arguments: argparse.Namespace) -> Iterator[str]:
    """Yields a report's lines, and raises after the last if any comparison failed.

    Only the `IPUConfig` takes gin's bindings, so that a preset can be checked. None reaches the estimators, the
    optimizer or the objective, where it could change the reference or spoil the comparison.
    """
    config = IPUConfig(layers_per_ipu=_LAYERS_PER_IPU[arguments.ipus])
    with using_bindings({}):
        estimator = IPUEstimator(config, arguments.ipus, arguments.precision, arguments.target, inference_batch_size=4)
        yield from _report(estimator, arguments)


def _report(estimator: IPUEstimator, arguments: argparse.Namespace) -> Iterator[str]:
    device = estimator.describe()
    network = T5.random(_ARCHITECTURE, seed=0)
    yield f"ipu_t5 {__version__}, Python {platform.python_version()}, torch {torch.__version__}"
    yield f"{platform.platform()}, Poplar SDK: {os.environ.get('POPLAR_SDK_ENABLED', 'POPLAR_SDK_ENABLED is not set')}"
    yield f"Running on {device}." + ("" if arguments.target == "rehearsal" else f" Precision: {arguments.precision}.")
    yield str(estimator.plan(_workload(network), _optimizer()))

    failures = 0
    runs = arguments.target != "offline"
    for check in [_check_training, _check_clipping, _check_inference] if runs else [_check_compiling]:
        for passed, finding in _findings(check, estimator):
            if not passed:
                failures += 1
            yield f"{'ok    ' if passed else 'FAILED'}  {finding}"
    if failures:
        raise UserError(f"{failures} of the checks failed. Please put the whole report in a bug report.")


def _findings(
    check: Callable[[IPUEstimator], Iterator[tuple[bool, str]]], estimator: IPUEstimator
) -> Iterator[tuple[bool, str]]:
    """What a check yields, each as whether it passed and what it found. An error counts as a failure."""
    try:
        yield from check(estimator)
    except Exception:  # Whatever the SDK raises belongs in the report.
        yield False, f"{check.__name__.rpartition('_')[2]} raised an error:\n{traceback.format_exc()}"


def _check_compiling(estimator: IPUEstimator) -> Iterator[tuple[bool, str]]:
    network = T5.random(_ARCHITECTURE, seed=0)
    estimator.compile_all(
        _workload(network), _optimizer(), network, _BATCH_SHAPE.lengths, SearchConfig(2, max_length=12)
    )
    yield True, "compiled training, scoring, the encoder and the decoder's step. Nothing was run or compared"


def _check_training(estimator: IPUEstimator) -> Iterator[tuple[bool, str]]:
    start = T5.random(_ARCHITECTURE, seed=0)
    tolerance, update_tolerance = _tolerances(estimator)
    on_ipu, on_cpu = copy.deepcopy(start), copy.deepcopy(start)
    expected, _ = _train(_cpu(), on_cpu, _RATES)
    losses, state = _train(estimator, on_ipu, _RATES[:-1])
    losses += _train(estimator, on_ipu, _RATES[-1:], state)[0]
    for step, (loss, wanted) in enumerate(zip(losses, expected), 1):
        yield abs(loss - wanted) <= tolerance * wanted, f"loss at step {step}: {loss:.5f}, and {wanted:.5f} on the CPU"
    error = _update_error(start, on_ipu, on_cpu)
    yield error <= update_tolerance, f"update over {len(_RATES)} steps, the last one resumed: off by {error:.3%}"


def _check_clipping(estimator: IPUEstimator) -> Iterator[tuple[bool, str]]:
    """Apart from the other training, since optimum-graphcore turned clipping off for failing."""
    start = T5.random(_ARCHITECTURE, seed=0)
    on_ipu, on_cpu = copy.deepcopy(start), copy.deepcopy(start)
    _train(estimator, on_ipu, _RATES[-1:], max_grad_norm=_MAX_GRAD_NORM)
    _train(_cpu(), on_cpu, _RATES[-1:], max_grad_norm=_MAX_GRAD_NORM)
    error = _update_error(start, on_ipu, on_cpu)
    yield error <= _tolerances(estimator)[1], f"update with a clipped gradient: off by {error:.3%}"


def _update_error(start: T5, on_ipu: T5, on_cpu: T5) -> float:
    """The distance between the two trained networks, relative to how far the CPU's has moved."""
    before, after, reference = (
        torch.nn.utils.parameters_to_vector(n.parameters()).detach() for n in (start, on_ipu, on_cpu)
    )
    return float((after - reference).norm() / (reference - before).norm())


def _check_inference(estimator: IPUEstimator) -> Iterator[tuple[bool, str]]:
    network = T5.random(_ARCHITECTURE, seed=0)
    examples = _examples()[:5]  # Five, so that a batch gets padded.
    on_ipu, on_cpu = (each.predictor(network, _BATCH_SHAPE.lengths) for each in (estimator, _cpu()))
    error = float(np.max(np.abs(np.array(on_ipu.score(examples)) / on_cpu.score(examples) - 1)))
    yield error <= _tolerances(estimator)[0], f"scores: off by at most {error:.3%}"

    _train(_cpu(), network, [0.01] * 60)  # Random weights give near ties, which rounding could tip either way.
    prompts = [Prompt(example.inputs) for example in examples]
    for name, options in {"greedy": SearchConfig(max_length=12), "beam": SearchConfig(2, max_length=12)}.items():
        texts, wanted = (
            [_text(best.tokens) for (best,) in each.generate(prompts, options)] for each in (on_ipu, on_cpu)
        )
        yield texts == wanted, f"{name} text: {texts}, and {'the same' if texts == wanted else wanted} on the CPU"


def _train(
    estimator: Estimator,
    network: T5,
    rates: Sequence[float],
    saved: TrainerState | None = None,
    max_grad_norm: float | None = None,
) -> tuple[list[float], TrainerState]:
    batch = Batch([[example] for example in _examples()])
    with contextlib.closing(estimator.trainer(_workload(network), _optimizer(max_grad_norm), 0, saved)) as trainer:
        return [trainer.run(step, [batch], [rate])[0].loss for step, rate in enumerate(rates)], trainer.state()


def _tolerances(estimator: IPUEstimator) -> tuple[float, float]:
    return _TOLERANCES["float32" if estimator.target == "rehearsal" else estimator.precision]


def _cpu() -> Estimator:
    return TorchEstimator("cpu", "float32", "flat")


def _optimizer(max_grad_norm: float | None = None) -> AdamW:
    # A tiny eps would blow rounding errors in tiny gradients up to whole steps.
    return AdamW(eps=1e-3, max_grad_norm=max_grad_norm)


def _workload(network: T5) -> T5Workload:
    return T5Workload(network, Objective(), _BATCH_SHAPE)


def _examples() -> list[Example]:
    return [Example(np.array([*text.encode(), _EOS_ID]), np.array([*text[::-1].encode(), _EOS_ID])) for text in _TEXTS]


def _text(tokens: list[int]) -> str:
    return bytes(token for token in tokens if token != _EOS_ID).decode()
