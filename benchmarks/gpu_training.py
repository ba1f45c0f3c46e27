"""The training part of `gpu_check.py`: ipu_t5 beside Transformers. On a GPU, both multiply in the same precision."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
import transformers
from gpu_cases import MODELS, PAD_ID, Job, measure, padded, parse_arguments, peer_model, peer_name, random_examples

import ipu_t5
from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import BatchShape
from ipu_t5.models.t5 import T5
from ipu_t5.training.objective import T5Workload

CASES = (("WMT", 32), ("MRPC", 32), ("WMT", 128))
STEPS = {"cuda": 6, "cpu": 1}  # In a round.
RATE = 1e-4


@contextlib.contextmanager
def ours(network: T5, examples: list[Example], size: int, device: str, optimizer: Any) -> Iterator[Job]:
    workload = T5Workload(network, ipu_t5.Objective(), BatchShape(size, {"inputs": 256, "targets": 256}, False))
    batches = [Batch([[example] for example in examples[at : at + size]]) for at in range(0, len(examples), size)]

    def train() -> int:
        for step, batch in enumerate(batches):
            trainer.run(step, [batch], [RATE])
        return sum(batch.num_tokens for batch in batches)

    with contextlib.closing(ipu_t5.TorchEstimator(device).trainer(workload, optimizer, 0, None)) as trainer:
        yield train


@contextlib.contextmanager
def theirs(model: torch.nn.Module, examples: list[Example], size: int, device: str, optimizer: str) -> Iterator[Job]:
    """The least that `Seq2SeqTrainer` does in a step with `group_by_length`. It doesn't clip, since we don't."""
    examples = sorted(examples, key=lambda example: len(example.inputs))
    is_mixed = "bfloat16" in ipu_t5.TorchEstimator(device).describe()
    if optimizer == "AdamW":
        update = torch.optim.AdamW(model.parameters(), RATE, fused=device == "cuda")
    else:
        update = transformers.Adafactor(model.parameters(), RATE, scale_parameter=False, relative_step=False)

    def train() -> int:
        for at in range(0, len(examples), size):
            inputs = padded([example.inputs for example in examples[at : at + size]], PAD_ID, device)
            labels = padded([example.targets for example in examples[at : at + size]], -100, device)
            with torch.autocast(device, torch.bfloat16, enabled=is_mixed):
                loss = model(input_ids=inputs, attention_mask=inputs != PAD_ID, labels=labels, use_cache=False).loss
            loss.backward()
            update.step()
            update.zero_grad()
        return sum(len(example.inputs) + len(example.targets) for example in examples)

    yield train


def main() -> None:
    arguments = parse_arguments(__doc__)
    architecture, device = MODELS[arguments.model], arguments.device
    network, model = T5.random(architecture, seed=0), peer_model(architecture, device).train()
    for data, size in CASES:
        case = f"{data}, {size} rows"
        work = (random_examples(data, STEPS[device] * size, architecture.vocab_size), size, device)
        measure(case, "ipu_t5, Adafactor", ours(network, *work, ipu_t5.Adafactor()), arguments)
        measure(case, f"{peer_name(model)}, AdamW", theirs(model, *work, "AdamW"), arguments)


if __name__ == "__main__":
    main()
