"""Training and decoding speed on a GPU: ipu_t5 beside Transformers, at the sizes of t5-small and flan-t5-base.

    python benchmarks/gpu.py

It needs no network, seqio or data. The weights and the tokens are random, and the lengths are drawn to resemble MRPC's
and WMT's. Both sides compute in bfloat16 on a GPU, and take turns in one process.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from typing import Callable, Mapping, Sequence

import contest
import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import ipu_t5
from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import BatchShape, Lengths
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.models.t5 import T5
from ipu_t5.training.objective import T5Workload

FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
MODELS = {
    "t5-small": ipu_t5.Architecture(),
    "flan-t5-base": ipu_t5.Architecture(d_model=768, num_heads=12, num_layers=12, **FLAN),
    "tiny": ipu_t5.Architecture(vocab_size=128, d_model=16, d_kv=8, d_ff=32, num_heads=2, num_layers=1),
}
# The median and the standard deviation of the logarithm, in t5-small's tokens, of the inputs and then the targets.
LENGTHS = {"MRPC": ((72, 0.23), (3, 0.3)), "WMT": ((29, 0.46), (30, 0.62))}
OUTPUT_TOKENS = 32
EOS_ID, PAD_ID = MODELS["t5-small"].eos_token_id, MODELS["t5-small"].pad_token_id
Job = Callable[[], int]  # Does a round of work, and returns its count of real tokens.


def random_examples(data: str, count: int, vocab_size: int) -> list[Example]:
    generator = np.random.default_rng(0)

    def tokens(median: float, deviation: float) -> np.ndarray:
        length = int(np.clip(generator.lognormal(np.log(median), deviation), 2, 256))
        return np.append(generator.integers(3, vocab_size, length - 1), EOS_ID)

    return [Example(*(tokens(*lengths) for lengths in LENGTHS[data])) for _ in range(count)]


def padded(sequences: Sequence[np.ndarray], padding: int, device: str) -> torch.Tensor:
    return pad_sequence([torch.as_tensor(ids) for ids in sequences], batch_first=True, padding_value=padding).to(device)


def peer_model(architecture: ipu_t5.Architecture, device: str) -> torch.nn.Module:
    config = transformers.T5Config(**architecture.to_config())
    with torch.device(device):
        return transformers.T5ForConditionalGeneration(config)


def our_training(network: T5, optimizer: object, examples: list[Example], size: int, device: str) -> Job:
    workload = T5Workload(network, ipu_t5.Objective(), BatchShape(size, {"inputs": 256, "targets": 256}, False))
    trainer = ipu_t5.TorchEstimator(device).trainer(workload, optimizer, 0, None)
    batches = [Batch([[example] for example in examples[at : at + size]]) for at in range(0, len(examples), size)]

    def train() -> int:
        for step, batch in enumerate(batches):
            trainer.run(step, [batch], [1e-4])
        return sum(batch.num_tokens for batch in batches)

    return train


def peer_training(model: torch.nn.Module, optimizer: object, examples: list[Example], size: int, device: str) -> Job:
    """The least that `Seq2SeqTrainer` does in a step with `group_by_length`. It doesn't clip, since we don't."""
    examples = sorted(examples, key=lambda example: len(example.inputs))

    def train() -> int:
        for at in range(0, len(examples), size):
            inputs = padded([example.inputs for example in examples[at : at + size]], PAD_ID, device)
            labels = padded([example.targets for example in examples[at : at + size]], -100, device)
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(input_ids=inputs, attention_mask=inputs != PAD_ID, labels=labels, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return sum(len(example.inputs) + len(example.targets) for example in examples)

    return train


def our_decoding(network: T5, examples: list[Example], beams: int, device: str) -> Job:
    predictor = ipu_t5.TorchEstimator(device).predictor(network, Lengths(256, OUTPUT_TOKENS))
    prompts, options = [Prompt(example.inputs) for example in examples], SearchConfig(beams, max_length=OUTPUT_TOKENS)
    return lambda: sum(len(outputs[0].tokens) for outputs in predictor.generate(prompts, options))


def peer_decoding(model: torch.nn.Module, examples: list[Example], beams: int, device: str) -> Job:
    def generate() -> int:
        inputs = padded([example.inputs for example in examples], PAD_ID, device)
        options = {"num_beams": beams, "max_new_tokens": OUTPUT_TOKENS, "min_new_tokens": OUTPUT_TOKENS}
        return model.generate(inputs, attention_mask=inputs != PAD_ID, **options)[:, 1:].cpu().numel()

    return generate


def tokens_a_second(jobs: Mapping[str, Job], rounds: int, device: str) -> dict[str, list[float]]:
    """The jobs take turns, after an untimed round each."""
    speeds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            tokens = job()
            if device == "cuda":
                torch.cuda.synchronize()
            speeds[name].append(tokens / (time.perf_counter() - start))
    return {name: values[1:] for name, values in speeds.items()}


def row(case: Sequence[str], ours: list[float], theirs: list[float]) -> list[str]:
    speeds = [f"{statistics.median(found):,.0f} ({min(found):,.0f} to {max(found):,.0f})" for found in (ours, theirs)]
    cells = [*case, *speeds, f"{statistics.median(ours) / statistics.median(theirs):.2f}"]
    print(*cells, sep=" | ", file=sys.stderr)  # As progress, since the tables come only at the end.
    return cells


def measure_training(name: str, steps: int, rounds: int, device: str) -> list[list[str]]:
    architecture, rows = MODELS[name], []
    network, model = T5.random(architecture, seed=0), peer_model(architecture, device).train()
    for data, size in (("MRPC", 32), ("WMT", 32), ("WMT", 256)):
        work = (random_examples(data, steps * size, architecture.vocab_size), size, device)
        adafactor = transformers.Adafactor(model.parameters(), 1e-4, scale_parameter=False, relative_step=False)
        jobs = {
            "ours, Adafactor": our_training(network, ipu_t5.Adafactor(), *work),
            "theirs, Adafactor": peer_training(model, adafactor, *work),
            "ours, AdamW": our_training(network, ipu_t5.AdamW(), *work),
            "theirs, AdamW": peer_training(model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), *work),
        }
        speeds = tokens_a_second(jobs, rounds, device)
        for optimizer in ("Adafactor", "AdamW"):
            case = (name, f"{data}, {size} rows", optimizer)
            rows.append(row(case, speeds[f"ours, {optimizer}"], speeds[f"theirs, {optimizer}"]))
    return rows


def measure_decoding(name: str, rounds: int, device: str) -> list[list[str]]:
    architecture, rows = MODELS[name], []
    network, model = T5.random(architecture, seed=0), peer_model(architecture, device).eval()
    if device == "cuda":
        model.bfloat16()
    for count, beams in ((1, 1), (192, 1), (192, 4)):
        work = (random_examples("WMT", count, architecture.vocab_size), beams, device)
        jobs = {"ours": our_decoding(network, *work), "theirs": peer_decoding(model, *work)}
        rows.append(row((name, str(count), str(beams)), **tokens_a_second(jobs, rounds, device)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["t5-small", "flan-t5-base"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=8, help="training steps in a round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    device, rounds = arguments.device, arguments.rounds
    if hasattr(torch.backends.cuda, "enable_cudnn_sdp"):
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape. ipu_t5 avoids it, so the peer does.
    attention = peer_model(MODELS["tiny"], "cpu").config._attn_implementation
    print(f"{ipu_t5.TorchEstimator(device).describe()}, torch {torch.__version__}")
    print(f"Transformers {transformers.__version__}, with {attention} attention, not compiled\n")
    speeds = ("ipu_t5, tokens a second", "Transformers", "Ratio")
    rows = [found for name in arguments.models for found in measure_training(name, arguments.steps, rounds, device)]
    contest.print_table(("Training", "Batches", "Optimizer", *speeds), rows)
    rows = [found for name in arguments.models for found in measure_decoding(name, rounds, device)]
    contest.print_table(("Decoding", "Inputs", "Beams", *speeds), rows)


if __name__ == "__main__":
    main()
