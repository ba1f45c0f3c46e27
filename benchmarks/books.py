"""Attribute transfer among three authors, with the infilling recipe and the quick classifier as its judge.

    IPU_T5_DATA_DIR=... python benchmarks/books.py runs/books

The books are Project Gutenberg's transcriptions. Nothing here is timed.
"""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

import contest

import ipu_t5

BOOKS = {"austen": "pride_and_prejudice.txt", "darwin": "voyage_of_the_beagle.txt", "doyle": "sherlock_holmes.txt"}
WORDS = range(6, 25)
SCORES = ("accuracy", "copy_accuracy", "self_bleu")

_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\bMr\.)(?<!\bDr\.)(?<!\bSt\.)(?<!\bMrs\.)(?<!\b[A-Z]\.) (?=[A-Z])")


def sentences(name: str) -> list[str]:
    """Without quotation marks and underscores, which would give away the transcriber and not the author."""
    whole = Path(os.environ["IPU_T5_DATA_DIR"], "text", name).read_text(encoding="utf-8-sig")
    book = re.sub('["_\u201c\u201d]', "", re.split(r"\*\*\* ?(?:START|END) OF.*", whole)[1]).replace("\u2019", "'")
    found = (text for part in re.split(r"\n\s*\n", book) for text in _SENTENCE_END.split(" ".join(part.split())))
    return [text for text in found if len(text.split()) in WORDS and text[-1] in ".!?" and not text.isupper()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir")
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--held_out", type=int, default=50, help="sentences of each book")
    arguments = parser.parse_args()

    texts = {author: sentences(name) for author, name in BOOKS.items()}
    ipu_t5.add_attribute_task("books", {"train": texts}, validation_size=arguments.held_out)
    ipu_t5.parse_gin("attributes/infilling.gin")
    model = ipu_t5.Model(arguments.model_dir)
    model.train("books", arguments.steps)
    (result,) = model.eval("books")

    directions = [f"{origin}_to_{target}/" for origin in BOOKS for target in BOOKS if origin != target]
    rows = [(each[:-1] or "all", *(f"{result[each + name]:.1f}" for name in SCORES)) for each in (*directions, "")]
    contest.print_table(("Direction", *SCORES), rows)
    print(
        f"Sentences: {[len(own) for own in texts.values()]}. The judge scores {result['judge_held_out_accuracy']:.1f}."
    )


if __name__ == "__main__":
    main()
