"""What labels cost in `classify`: 2 against 50, on inputs of 100 tokens, beside scoring each pair on its own.

    python benchmarks/classify.py

It runs on one thread, and times the process's CPU time, so other work on the machine matters less.
"""

from __future__ import annotations

import argparse
import itertools
import random
import time
from typing import Callable

import contest
import torch

import ipu_t5

INPUT_TOKENS = 100  # With EOS.
# Each is one token of T5's.
WORDS = (  # noqa: SIM905
    "card account money bank loan credit price order phone music film game book school water food house car train "
    "road city country world family child friend doctor health time year day night light fire air land sea river "
    "tree garden office market paper letter story news law power team work"
).split()


def label_sets() -> dict[str, list[str]]:
    """Fifty labels of each kind. Those that begin alike share some of the decoder's work."""

    def unrelated(length: int) -> list[str]:
        return [" ".join((WORDS * 2)[start : start + length]) for start in range(50)]

    nested = itertools.product(WORDS[:5], WORDS[5:7], WORDS[7:12])
    return {
        "3 tokens and EOS, no shared prefix": unrelated(3),
        "3 tokens and EOS, in 5 groups of 2 of 5": [" ".join(words) for words in nested],
        "2 tokens and EOS, no shared prefix": unrelated(2),
    }


def milliseconds(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """Each call's least CPU time. They take turns."""
    times = []
    for call in calls * rounds:
        start = time.process_time()
        call()
        times.append(1000 * (time.process_time() - start))
    return [min(times[index :: len(calls)]) for index in range(len(calls))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--texts", type=int, default=8, help="in a call")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    model = ipu_t5.load(arguments.model, precision=arguments.precision, device="cpu")
    texts = [" ".join(random.Random(seed).choices(WORDS, k=INPUT_TOKENS - 1)) for seed in range(arguments.texts)]
    if set(model.runner.vocabulary.lengths(texts)) != {INPUT_TOKENS}:
        parser.error("The texts are made for T5's vocabulary, and this model has another.")

    rows = []
    for kind, labels in label_sets().items():
        pair = [labels[0], labels[-1]]
        calls = [lambda chosen=chosen: model.classify(texts, chosen) for chosen in (pair, labels)]
        two, fifty = (total / len(texts) for total in milliseconds(calls, arguments.rounds))
        (apart,) = milliseconds([lambda labels=labels: model.score(texts[0], labels)], 1)
        rows.append((kind, f"{two:.0f}", f"{fifty:.0f}", f"{fifty / two:.2f}", f"{apart:.0f}"))
    contest.print_table(("Labels", "2, ms a text", "50, ms a text", "Ratio", "50 by `score`, ms"), rows)


if __name__ == "__main__":
    main()
