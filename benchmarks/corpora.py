"""The benchmarks' texts, read without seqio, so that TensorFlow doesn't count toward a peer's memory."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path


def mrpc(split: str = "train") -> list[tuple[str, str]]:
    rows = (line.split("\t") for line in _lines(f"glue/MRPC/{split}.tsv")[1:])
    return [
        (f"mrpc sentence1: {first} sentence2: {second}", ("not_equivalent", "equivalent")[int(label)])
        for label, _, _, first, second in rows
    ]


def wmt() -> list[tuple[str, str]]:
    pairs = zip(_lines("wmt/newstest2013.en"), _lines("wmt/newstest2013.de"))
    return [(f"translate English to German: {english}", german) for english, german in pairs]


def disfl_qa(split: str) -> list[tuple[str, str]]:
    questions = json.loads("".join(_lines(f"disfl_qa/{split}.json")))
    return [(question["disfluent"], question["original"]) for question in questions.values()]


def _lines(name: str) -> list[str]:
    path = Path(os.environ.get("IPU_T5_DATA_DIR", "."), name)
    if not path.is_file():
        sys.exit(f"Set IPU_T5_DATA_DIR to a folder with {name}.")
    return path.read_text(encoding="utf-8").rstrip("\n").split("\n")
