"""The time that trained rewriters take on Yelp's development sentences, many in a call and one in a call.

    IPU_T5_DATA_DIR=... python benchmarks/rewrite.py runs/infilling runs/yelp

Each ratio is to the first model. They take turns, so that a change in the machine's speed falls on all. Run it with
nothing else busy.
"""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path

import contest

import ipu_t5

TARGETS = {"sentiment.dev.0": "positive", "sentiment.dev.1": "negative"}


def seconds(model: ipu_t5.TextModel, calls: list[list[str]], attribute: str) -> float:
    began = time.perf_counter()
    for texts in calls:
        model.predict(texts, attribute=attribute)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="runs or exports that were trained on yelp")
    parser.add_argument("--precision", nargs="+", default=["float32", "int8"])
    parser.add_argument("--sentences", type=int, default=48, help="in a call. A quarter as many are rewritten alone.")
    arguments = parser.parse_args()

    rows = []
    for precision in arguments.precision:
        models = {name: ipu_t5.load(name, precision=precision) for name in arguments.models}
        many, one = dict.fromkeys(models, 0.0), dict.fromkeys(models, 0.0)  # Milliseconds for a sentence.
        for file, attribute in TARGETS.items():
            warm_up, *texts = Path(os.environ["IPU_T5_DATA_DIR"], "yelp", file).read_text().splitlines()
            texts = texts[: arguments.sentences]
            for name, model in models.items():
                seconds(model, [[warm_up]], attribute)
                many[name] += 1000 * seconds(model, [texts], attribute) / len(texts) / len(TARGETS)
                alone = [[text] for text in texts[::4]]
                one[name] += 1000 * seconds(model, alone, attribute) / len(alone) / len(TARGETS)
        for name in models:
            cells = [(f"{ms[name]:.1f}", f"{ms[arguments.models[0]] / ms[name]:.1f}") for ms in (many, one)]
            rows.append([name, precision, *cells[0], *cells[1]])
    contest.print_table(("Model", "Precision", "Many, ms each", "Ratio", "One, ms", "Ratio"), rows)


if __name__ == "__main__":
    main()
