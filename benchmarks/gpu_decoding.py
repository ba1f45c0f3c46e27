"""The decoding part of `gpu_check.py`: ipu_t5 beside `generate`, and then without each of its fast paths in turn.

On a GPU, both hold their weights in bfloat16, or in float16 where that isn't native.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import Any, ContextManager, Iterator
from unittest import mock

import torch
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
from ipu_t5.core.batch import Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.estimators.pytorch import cuda_graphs, device_weights, predictor
from ipu_t5.estimators.pytorch.inference_weights import clear_inference_weights, for_inference
from ipu_t5.models.lora_adapters import with_lora
from ipu_t5.models.t5 import T5

OUTPUT_TOKENS = 32
CASES = ((1, 1), (192, 1), (192, 4))  # The inputs in a call, and the beams.
AS_IT_IS = contextlib.nullcontext()
# Each of these turns one fast path off.
WITHOUT = {
    "no CUDA graphs": mock.patch.dict(os.environ, {cuda_graphs.SWITCH: "0"}),
    "graphs recorded in each call": mock.patch.object(predictor, "keep_idle_decoder", lambda network, decoder: None),
    "float32 weights under autocast": mock.patch.object(
        predictor,
        "for_inference",
        lambda network, on: for_inference(network, dataclasses.replace(on, precision="float32")),
    ),
}
LORA = {"LoRA merged": AS_IT_IS, "LoRA apart": mock.patch.object(device_weights, "merged", lambda network: network)}


def precision_on(device: str) -> str:
    if device == "cpu":
        return "float32"
    return "bfloat16" if "bfloat16" in ipu_t5.TorchEstimator(device).describe() else "float16"


@contextlib.contextmanager
def ours(network: T5, examples: list[Example], beams: int, device: str, change: ContextManager[Any]) -> Iterator[Job]:
    generate = (
        ipu_t5.TorchEstimator(device, precision_on(device)).predictor(network, Lengths(256, OUTPUT_TOKENS)).generate
    )
    prompts, options = [Prompt(example.inputs) for example in examples], SearchConfig(beams, max_length=OUTPUT_TOKENS)
    try:
        with change, refusing_fallbacks():
            yield lambda: sum(len(outputs[0].tokens) for outputs in generate(prompts, options))
    finally:
        clear_inference_weights(network)


@contextlib.contextmanager
def theirs(model: torch.nn.Module, examples: list[Example], beams: int, device: str, **more: Any) -> Iterator[Job]:
    def generate() -> int:
        inputs = padded([example.inputs for example in examples], PAD_ID, device)
        options = {"num_beams": beams, "max_new_tokens": OUTPUT_TOKENS, "min_new_tokens": OUTPUT_TOKENS}
        return model.generate(inputs, attention_mask=inputs != PAD_ID, **options, **more)[:, 1:].cpu().numel()

    yield generate


def main() -> None:
    arguments = parse_arguments(__doc__)
    architecture, device = MODELS[arguments.model], arguments.device
    network, model = T5.random(architecture, seed=0), peer_model(architecture, device).eval()
    model.to(getattr(torch, precision_on(device)))
    cases = {
        f"{count} in a call, beam {beams}": (random_examples("WMT", count, architecture.vocab_size), beams, device)
        for count, beams in CASES
    }
    for case, work in cases.items():
        measure(case, "ipu_t5", ours(network, *work, AS_IT_IS), arguments)
        measure(case, peer_name(model), theirs(model, *work), arguments)

    # The rest comes after those, in case the time runs out.
    greedy, adapted = list(cases.items())[:2], with_lora(network, ipu_t5.LoRA())
    for case, work in greedy:
        for chosen, changes in ((network, WITHOUT), (adapted, LORA)):
            for name, change in changes.items():
                measure(case, f"ipu_t5, {name}", ours(chosen, *work, change), arguments)
    for case, work in greedy:  # On a GPU, a static cache makes `generate` compile the model.
        job = theirs(model, *work, cache_implementation="static")
        measure(case, f"{peer_name(model)}, static cache", job, arguments)


if __name__ == "__main__":
    main()
