"""The decoding part of `gpu_check.py`: ipu_t5 beside `generate`. On a GPU, both compute in bfloat16."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch
from gpu_cases import MODELS, PAD_ID, Job, measure, padded, parse_arguments, peer_model, peer_name, random_examples

import ipu_t5
from ipu_t5.core.batch import Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.models.t5 import T5

OUTPUT_TOKENS = 32


@contextlib.contextmanager
def ours(network: T5, examples: list[Example], beams: int, device: str) -> Iterator[Job]:
    predictor = ipu_t5.TorchEstimator(device).predictor(network, Lengths(256, OUTPUT_TOKENS))
    prompts, options = [Prompt(example.inputs) for example in examples], SearchConfig(beams, max_length=OUTPUT_TOKENS)
    yield lambda: sum(len(outputs[0].tokens) for outputs in predictor.generate(prompts, options))


@contextlib.contextmanager
def theirs(model: torch.nn.Module, examples: list[Example], beams: int, device: str) -> Iterator[Job]:
    def generate() -> int:
        inputs = padded([example.inputs for example in examples], PAD_ID, device)
        options = {"num_beams": beams, "max_new_tokens": OUTPUT_TOKENS, "min_new_tokens": OUTPUT_TOKENS}
        return model.generate(inputs, attention_mask=inputs != PAD_ID, **options)[:, 1:].cpu().numel()

    yield generate


def main() -> None:
    arguments = parse_arguments(__doc__)
    architecture, device = MODELS[arguments.model], arguments.device
    network, model = T5.random(architecture, seed=0), peer_model(architecture, device).eval()
    if device == "cuda":
        model.bfloat16()
    for count, beams in ((1, 1), (192, 1), (192, 4)):
        case = f"{count} in a call, beam {beams}"
        work = (random_examples("WMT", count, architecture.vocab_size), beams, device)
        measure(case, "ipu_t5", ours(network, *work), arguments)
        measure(case, peer_name(model), theirs(model, *work), arguments)


if __name__ == "__main__":
    main()
