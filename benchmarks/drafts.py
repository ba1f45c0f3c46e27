"""Drafts from the input: one sentence a call with them and without, in correction and in translation.

    IPU_T5_DATA_DIR=... python benchmarks/drafts.py --model_dir runs/disfl_qa

It first tunes t5-small on Disfl-QA, unless `--model_dir` has that run already. Run it with nothing else busy.
"""

from __future__ import annotations

import argparse
import tempfile
import time

import contest
import corpora
import peer

import ipu_t5

STEPS = 100


def compare(model: ipu_t5.Model, pairs: list[tuple[str, str]]) -> list[str]:
    """The two settings take turns on each sentence, so that a change in the machine's speed falls on both."""
    seconds = {"none": 0.0, "auto": 0.0}
    outputs: dict[str, list[str]] = {"none": [], "auto": []}
    model.predict([pairs[0][0]])
    for index, (text, _) in enumerate(pairs):
        for draft in sorted(seconds, reverse=index % 2 == 1):
            began = time.perf_counter()
            outputs[draft] += model.predict([text], draft=draft)
            seconds[draft] += time.perf_counter() - began
    return [
        *(f"{1000 * total / len(pairs):.1f}" for total in seconds.values()),
        f"{seconds['none'] / seconds['auto']:.2f}",
        f"{sum(map(str.__ne__, *outputs.values()))} of {len(pairs)}",
        str(sum(output == target for output, (_, target) in zip(outputs["auto"], pairs))),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_dir", required=True)
    parser.add_argument("--sentences", type=int, default=200, help="to correct. A quarter as many are translated.")
    arguments = parser.parse_args()
    ipu_t5.Model(arguments.model_dir, peer.MODEL).train(
        ipu_t5.Dataset(corpora.disfl_qa("train"), missing="skip"), STEPS
    )
    rows = []
    with tempfile.TemporaryDirectory() as untuned:
        for name, folder, pairs in (
            ("Disfl-QA", arguments.model_dir, corpora.disfl_qa("dev")[: arguments.sentences]),
            ("Translation", untuned, corpora.wmt()[: arguments.sentences // 4]),
        ):
            for precision in ("float32", "int8"):
                model = ipu_t5.Model(folder, peer.MODEL, estimator=ipu_t5.TorchEstimator("cpu", precision))
                rows.append([f"{name}, {precision}", *compare(model, pairs)])
    contest.print_table(("", "Without, ms", "With, ms", "Ratio", "Outputs changed", "Exactly right"), rows)


if __name__ == "__main__":
    main()
