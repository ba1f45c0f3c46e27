"""The training part of `gpu_check.py`: ipu_t5 beside Transformers. On a GPU, both multiply in the same precision.

The uncompiled settings come first, since a compiler may use up the time. On a CPU, it takes a GPU's paths, and traces
the compiled settings without generating code. That shows that it runs, and nothing about speed.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
from typing import Any, Iterator, NamedTuple, Sequence

import torch
import transformers
from gpu_cases import (
    MODELS,
    PAD_ID,
    Job,
    measure,
    padded,
    parse_arguments,
    peer_model,
    peer_name,
    random_examples,
    refusing_fallbacks,
)

import ipu_t5
from ipu_t5.core import gpu_paths, versions
from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import BatchShape
from ipu_t5.models.t5 import T5
from ipu_t5.training.objective import T5Workload

CASES = (("WMT", 32), ("MRPC", 32), ("WMT", 128))  # Each path is turned off in the first.
STEPS = {"cuda": 6, "cpu": 1}  # In a round.
RATE = 1e-4


class Case(NamedTuple):
    name: str
    examples: list[Example]
    size: int
    device: str

    def batches(self, examples: list[Example]) -> list[list[Example]]:
        return [examples[at : at + self.size] for at in range(0, len(examples), self.size)]

    @property
    def tokens(self) -> int:
        return sum(len(example.inputs) + len(example.targets) for example in self.examples)


@contextlib.contextmanager
def ours(network: T5, case: Case, optimizer: Any, compiled: bool = False, off: Sequence[str] = ()) -> Iterator[Job]:
    workload = T5Workload(network, ipu_t5.Objective(), BatchShape(case.size, {"inputs": 256, "targets": 256}, False))
    batches = [Batch([[example] for example in examples]) for examples in case.batches(case.examples)]

    def train() -> int:
        for step, batch in enumerate(batches):
            trainer.run(step, [batch], [RATE])
        return case.tokens

    with gpu_paths.overridden(case.device, off), refusing_fallbacks():
        estimator = ipu_t5.TorchEstimator(case.device, compile_blocks=compiled)
        with contextlib.closing(estimator.trainer(workload, optimizer, 0, None)) as trainer:
            yield train


@contextlib.contextmanager
def theirs(model: torch.nn.Module, case: Case, optimizer: str) -> Iterator[Job]:
    """The least that `Seq2SeqTrainer` does in a step with `group_by_length`. It doesn't clip, since we don't."""
    device = case.device
    batches = case.batches(sorted(case.examples, key=lambda example: len(example.inputs)))
    is_mixed = "bfloat16" in ipu_t5.TorchEstimator(device).describe()
    if optimizer == "AdamW":
        update = torch.optim.AdamW(model.parameters(), RATE, fused=device == "cuda")
    else:
        update = transformers.Adafactor(model.parameters(), RATE, scale_parameter=False, relative_step=False)

    def train() -> int:
        for examples in batches:
            inputs = padded([example.inputs for example in examples], PAD_ID, device)
            labels = padded([example.targets for example in examples], -100, device)
            with torch.autocast(device, torch.bfloat16, enabled=is_mixed):
                loss = model(input_ids=inputs, attention_mask=inputs != PAD_ID, labels=labels, use_cache=False).loss
            loss.backward()
            update.step()
            update.zero_grad()
        return case.tokens

    yield train


def measure_uncompiled(network: T5, model: Any, cases: Sequence[Case], arguments: argparse.Namespace) -> None:
    for case in cases:
        measure(case.name, "ipu_t5, Adafactor", ours(network, case, ipu_t5.Adafactor()), arguments)
        measure(case.name, "ipu_t5, AdamW", ours(network, case, ipu_t5.AdamW()), arguments)
        measure(case.name, f"{peer_name(model)}, AdamW", theirs(model, case, "AdamW"), arguments)
    case = cases[0]
    measure(case.name, f"{peer_name(model)}, Adafactor", theirs(model, case, "Adafactor"), arguments)
    for path in gpu_paths.NAMES:
        job = ours(network, case, ipu_t5.Adafactor(), off=[path])
        measure(case.name, f"ipu_t5, Adafactor, without {path}", job, arguments)


def measure_compiled(network: T5, model: Any, cases: Sequence[Case], arguments: argparse.Namespace) -> None:
    # A block at a time, as for ours: the blocks share their graphs, so compiling takes a fraction of the whole model's.
    for block in (*model.encoder.block, *model.decoder.block):
        block.compile(dynamic=True)
    for case in cases:
        job = ours(network, case, ipu_t5.Adafactor(), compiled=True)
        measure(case.name, "ipu_t5, Adafactor, compiled", job, arguments)
        measure(case.name, f"{peer_name(model)}, AdamW, compiled blocks", theirs(model, case, "AdamW"), arguments)


def main() -> None:
    arguments = parse_arguments(__doc__)
    architecture, device = MODELS[arguments.model], arguments.device
    network, model = T5.random(architecture, seed=0), peer_model(architecture, device).train()
    cases = [
        Case(f"{data}, {size} rows", random_examples(data, STEPS[device] * size, architecture.vocab_size), size, device)
        for data, size in CASES
    ]
    measure_uncompiled(network, model, cases, arguments)
    if not versions.TORCH_COMPILES_BLOCKS:
        return
    if device == "cpu":
        torch.compile, cases = functools.partial(torch.compile, backend="eager"), cases[:1]
    measure_compiled(network, model, cases, arguments)
    whole = torch.compile(peer_model(architecture, device).train(), dynamic=True)
    for case in cases:
        measure(case.name, f"{peer_name(model)}, AdamW, compiled whole", theirs(whole, case, "AdamW"), arguments)


if __name__ == "__main__":
    main()
