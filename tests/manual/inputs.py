"""The files that the manual takes its reader to have. All are made up, and a few rows long."""

import csv
import itertools
import shutil

from tests import tiny
from tests.conftest import ROOT

_THINGS = ("soup", "bread", "service", "coffee", "room")
_WORDS = {"negative": ("awful", "poor"), "positive": ("great", "lovely")}
_TEXTS = {
    label: [f"the {thing} was {word} ." for thing, word in itertools.product(_THINGS, words)]
    for label, words in _WORDS.items()
}
_REVIEWS = [(text, label) for label, texts in _TEXTS.items() for text in texts]
_SENTENCES = [text for text, _ in _REVIEWS]


def write_readers_files(folder):
    reviews = [("text", "label", "body", "title"), *((text, label, text, text[4:]) for text, label in _REVIEWS)]
    for name in ("reviews.csv", "new_reviews.csv", "articles.csv"):
        write_table(folder / name, reviews)
    write_table(folder / "new.csv", reviews, ";")
    for name in ("train.tsv", "validation.tsv"):
        write_table(folder / name, _REVIEWS, "\t")
    _write_lines(folder / "inputs.txt", _SENTENCES)
    for name in ("books/first.txt", "books/second.txt"):
        _write_lines(folder / name, _SENTENCES * 20)
    for name in ("train_5500.label", "TREC_10.label"):
        _write_lines(folder / name, [f"LOC:other Where is the {thing} ?" for thing in _THINGS])
    shutil.copytree(ROOT / "tests" / "compat" / "mesh" / "t5_1_0", folder / "mesh_model")
    tiny.write_pieces(folder / "spiece.model", tiny.WORDS[:4])  # With its sentinels, it must fit 128 embeddings.


def write_public_sets(folder):
    """Writes a few rows of GLUE and Yelp in their official layouts, for IPU_T5_DATA_DIR."""
    pairs = list(enumerate(zip(_SENTENCES[:8], _SENTENCES[8:])))
    glue = {
        "MRPC": [("Quality", "#1 String", "#2 String"), *((row % 2, *pair) for row, pair in pairs)],
        "RTE": [
            ("label", "sentence1", "sentence2"),
            *(("not_entailment" if row % 2 else "entailment", *pair) for row, pair in pairs),
        ],
        "SST-2": [("label", "sentence"), *((row % 2, text) for row, (text, _) in pairs)],
    }
    for (name, rows), split in itertools.product(glue.items(), ("train", "dev")):
        write_table(folder / "glue" / name / f"{split}.tsv", rows, "\t")
    for digit, (texts, others) in enumerate(itertools.permutations(_TEXTS.values())):
        # `Rewriting` refuses a handful of texts, in which no word is clearly a mark.
        train = [f"{start}{text}" for start in ("", "so ", "and ", "well , ") for text in texts[:-2]]
        for split, own in (("train", train), ("dev", texts[-2:-1]), ("test", texts[-1:])):
            _write_lines(folder / "yelp" / f"sentiment.{split}.{digit}", own)
        _write_lines(folder / "yelp" / f"reference.{digit}", [f"{texts[-1]}\t{others[-1]}"])


def write_table(path, rows, separator=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator, lineterminator="\n").writerows(rows)


def _write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
