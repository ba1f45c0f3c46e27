"""What `gpu_check.py`'s scripts share: their arguments, models and examples, and how a setting is timed and reported.

The weights and the tokens are random, and the lengths are drawn to resemble MRPC's and WMT's.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import json
import logging
import time
import traceback
from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import ipu_t5
from ipu_t5.core.batch import Example
from ipu_t5.core.errors import first_line
from ipu_t5.core.logging import log

FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
MODELS = {
    "t5-small": ipu_t5.Architecture(),
    "flan-t5-base": ipu_t5.Architecture(d_model=768, num_heads=12, num_layers=12, **FLAN),
    "tiny": ipu_t5.Architecture(vocab_size=128, d_model=16, d_kv=8, d_ff=32, num_heads=2, num_layers=1, **FLAN),
}
# The median and the standard deviation of the logarithm, in t5-small's tokens, of the inputs and then the targets.
LENGTHS = {"MRPC": ((72, 0.23), (3, 0.3)), "WMT": ((29, 0.46), (30, 0.62))}
EOS_ID, PAD_ID = MODELS["t5-small"].eos_token_id, MODELS["t5-small"].pad_token_id
Job = Callable[[], int]  # Does a round of work, and returns its count of real tokens.


def parse_arguments(description: str | None) -> argparse.Namespace:
    """A script's `model`, `device` and `rounds`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", choices=MODELS, default="t5-small")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    if hasattr(torch.backends.cuda, "enable_cudnn_sdp"):
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape. ipu_t5 avoids it, so the peer does.
    return parser.parse_args()


def measure(case: str, setting: str, job: ContextManager[Job], arguments: argparse.Namespace) -> None:
    """Times the job's rounds after an untimed one, and prints a line of JSON, with its speeds or its error.

    Transformers' settings have names that begin with "Transformers". The best of them is the base of a case's ratios.
    """
    result: dict[str, Any] = {"case": case, "setting": setting}
    try:
        with job as run:
            (_, warm_up), *rounds = (_timed(run, arguments.device) for _ in range(arguments.rounds + 1))
        result.update(speeds=[tokens / seconds for tokens, seconds in rounds], warm_up=warm_up)
    except Exception as error:  # The other settings can still be measured.
        traceback.print_exc()
        result["error"] = f"{type(error).__name__}: {first_line(error)}"
    print(json.dumps(result), flush=True)
    if arguments.device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def refusing_fallbacks() -> Iterator[None]:
    """Makes a setting fail if ipu_t5 has fallen back from it, since its speed would be another setting's."""
    messages: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return True

    log.addFilter(note)
    try:
        yield
    finally:
        log.removeFilter(note)
    if fallbacks := [message for message in messages if " without " in message]:
        raise RuntimeError(fallbacks[0])


def _timed(job: Job, device: str) -> tuple[int, float]:
    start = time.perf_counter()
    tokens = job()
    if device == "cuda":
        torch.cuda.synchronize()
    return tokens, time.perf_counter() - start


def random_examples(data: str, count: int, vocab_size: int) -> list[Example]:
    generator = np.random.default_rng(0)

    def tokens(median: float, deviation: float) -> np.ndarray:
        length = int(np.clip(generator.lognormal(np.log(median), deviation), 2, 256))
        return np.append(generator.integers(3, vocab_size, length - 1), EOS_ID)

    return [Example(*(tokens(*lengths) for lengths in LENGTHS[data])) for _ in range(count)]


def padded(sequences: Sequence[np.ndarray], padding: int, device: str) -> torch.Tensor:
    return pad_sequence([torch.as_tensor(ids) for ids in sequences], batch_first=True, padding_value=padding).to(device)


def peer_model(architecture: ipu_t5.Architecture, device: str) -> torch.nn.Module:
    """Transformers' T5, with its default attention, which is SDPA where its release has that for T5."""
    config = transformers.T5Config(**architecture.to_config())
    with torch.device(device):
        return transformers.T5ForConditionalGeneration(config)


def peer_name(model: torch.nn.Module) -> str:
    """How the names of this model's settings begin."""
    return f"Transformers, {model.config._attn_implementation} attention"
