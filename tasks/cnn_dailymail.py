"""CNN/DailyMail (Hermann et al. 2015), cased and not anonymized, in the splits of See, Liu and Manning (2017)."""

from __future__ import annotations

import csv
import functools
import hashlib
from pathlib import Path
from typing import Iterator

from ipu_t5 import metrics
from ipu_t5.data import prompts
from ipu_t5.data.public_datasets import FileLayout, HubFiles, PublicSplit, read_json_lines
from ipu_t5.data.seqio.data_sources import LargePublicSource, register_public_task
from ipu_t5.data.text_files import read_lines

_SPLITS = {"train": ("train", 287113), "validation": ("val", 13368), "test": ("test", 11490)}
_SENTENCE_ENDS = tuple(".!?'`\")\u2019\u201d")


def register() -> None:
    locations = {
        split: PublicSplit(_layouts(split, listed), HubFiles("abisee/cnn_dailymail", f"3.0.0/{split}"), rows)
        for split, (listed, rows) in _SPLITS.items()
    }
    prompt = functools.partial(prompts.summarize, article_key="article", summary_key="highlights")
    source = LargePublicSource("cnn_dailymail", locations, prompt)
    published = functools.partial(metrics.rouge, tokenizer="ascii")
    register_public_task(["cnn_dailymail", "cnn_dailymail_v002"], source, [published])


def _layouts(split: str, listed: str) -> list[FileLayout]:
    """A split's possible files, best first. The set mostly circulates as tables, and a sample is the last resort."""
    tables = [
        FileLayout([f"cnn_dailymail/{stem}.{extension}"], read)
        for stem in (split, f"{split}_sample")
        for extension, read in (("jsonl", read_json_lines), ("csv", _read_csv))
    ]
    originals = [f"url_lists/all_{listed}.txt", "cnn/stories", "dailymail/stories"]
    return [*tables[:2], FileLayout([f"cnn_dailymail/{name}" for name in originals], _read_stories), *tables[2:]]


def _read_csv(path: Path) -> Iterator[prompts.Record]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        try:
            for row in csv.DictReader(file, strict=True):
                if None in row or None in row.values():
                    raise ValueError("its cells don't match the header")
                yield row
        except csv.Error as error:
            raise ValueError(error) from None


def _read_stories(urls: Path, *folders: Path) -> Iterator[prompts.Record]:
    """Reads the original stories, each of whose files is named for the hash of its address."""
    for url in filter(None, map(str.strip, read_lines(urls))):
        paths = [folder / f"{hashlib.sha1(url.encode()).hexdigest()}.story" for folder in folders]
        article, *highlights = "\n".join(read_lines(next(filter(Path.exists, paths), paths[0]))).split("@highlight")
        yield {"article": _sentences(article), "highlights": "\n".join(map(_sentences, highlights))}


def _sentences(text: str) -> str:
    """Joins lines. Captions and highlights lack a full stop, which is added as in the hub's version 3.0.0."""
    lines = filter(None, map(str.strip, text.split("\n")))
    return " ".join(line if line.endswith(_SENTENCE_ENDS) else f"{line} ." for line in lines)
