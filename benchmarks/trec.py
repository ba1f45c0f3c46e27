"""Learning something new: accuracy on TREC's six coarse classes, for ipu_t5 and Transformers' Seq2SeqTrainer.

    IPU_T5_DATA_DIR=... python benchmarks/trec.py

The questions and labels are Li and Roth's (2002). Nothing here is timed.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from pathlib import Path

import peer

import ipu_t5

WORDS = {
    "ABBR": "abbreviation",
    "DESC": "description",
    "ENTY": "entity",
    "HUM": "human",
    "LOC": "location",
    "NUM": "number",
}


def read(name: str) -> list[tuple[str, str]]:
    """Lines read `COARSE:fine question`. The training file isn't valid UTF-8."""
    lines = Path(os.environ["IPU_T5_DATA_DIR"], "trec", name).read_text(encoding="latin-1").splitlines()
    return [(f"trec question: {line.split(' ', 1)[1]}", WORDS[line.split(":")[0]]) for line in lines]


def ours(train: list[tuple[str, str]], test: list[tuple[str, str]], steps: int, seed: int, folder: str) -> float:
    trec = ipu_t5.Dataset({"train": train, "validation": test})
    model = ipu_t5.Model(
        folder,
        peer.MODEL,
        batch_size=peer.BATCH_SIZE,
        learning_rate_schedule=peer.LEARNING_RATE,
        estimator=ipu_t5.TorchEstimator(precision="float32"),
        seed=seed,
    )
    model.train(trec, steps)
    return model.eval(trec, max_length=8)[0]["accuracy"]


def theirs(train: list[tuple[str, str]], test: list[tuple[str, str]], steps: int, seed: int, folder: str) -> float:
    model, tokenizer, _ = peer.train(train, steps, folder, seed=seed, lr_scheduler_type="constant")
    questions, labels = zip(*test)
    inputs = tokenizer(list(questions), padding=True, return_tensors="pt").to(model.device)
    answers = tokenizer.batch_decode(model.eval().generate(**inputs, max_new_tokens=8), skip_special_tokens=True)
    return 100 * sum(answer == label for answer, label in zip(answers, labels)) / len(labels)


def main() -> None:
    contestants = {"ipu_t5": ours, "Seq2SeqTrainer": theirs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=contestants)
    arguments = parser.parse_args()
    train, test = read("train_5500.label"), read("TREC_10.label")
    for name in [arguments.only] if arguments.only else contestants:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {contestants[name](train, test, arguments.steps, arguments.seed, folder):.1f}", flush=True)


if __name__ == "__main__":
    main()
