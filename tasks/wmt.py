"""The WMT news translation tasks (Bojar et al. 2014 to 2016, Barrault et al. 2019), from English."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path
from typing import Iterator, Sequence

from ipu_t5 import metrics
from ipu_t5.core.errors import UserError
from ipu_t5.data import prompts
from ipu_t5.data.public_datasets import FileLayout, HubFiles, PublicSplit
from ipu_t5.data.seqio.data_sources import LargePublicSource, register_public_task

# For each edition and language: the sets that TFDS, and so T5, takes for validation and for test.
_HELD_OUT = {
    ("wmt_t2t", "de"): (["newstest2013"], ["newstest2014"]),
    ("wmt14", "de"): (["newstest2013"], ["newstest2014"]),
    ("wmt19", "de"): (["newstest2018"], []),
    ("wmt14", "fr"): (["newstest2013"], ["newstest2014"]),
    ("wmt15", "fr"): (["newsdiscussdev2015", "newstest2014"], ["newsdiscusstest2015"]),
    ("wmt16", "ro"): (["newsdev2016"], ["newstest2016"]),
}


def register() -> None:
    for (edition, language), (validation, test) in _HELD_OUT.items():
        locations = {
            split: PublicSplit(_layouts(stems, language), HubFiles(f"wmt/{edition}", f"{language}-en/{split}"))
            for split, stems in {"train": ["train"], "validation": validation, "test": test}.items()
            if stems
        }
        name = f"{edition}_en{language}"
        source = LargePublicSource(name, locations, functools.partial(_prompt, language))
        register_public_task([name, f"{name}_v003"], source, [metrics.bleu])


def _prompt(language: str, x: prompts.Record) -> prompts.TextExample:
    return prompts.translate(x["translation"], "en", language)


def _layouts(stems: Sequence[str], language: str) -> list[FileLayout]:
    """A split's possible files. From 2014 each pair of languages has its own English side, and may have a folder."""
    read = functools.partial(_read, language)
    return [
        FileLayout([f"{folder}/{stem}.{side}" for stem in stems for side in ("en", language)], read)
        for folder in (f"wmt/en-{language}", "wmt")
    ]


def _read(language: str, *paths: Path) -> Iterator[prompts.Record]:
    for english, other in zip(paths[::2], paths[1::2]):
        for count, pair in enumerate(itertools.zip_longest(_lines(english), _lines(other))):
            if None in pair:
                shorter, longer = (english, other) if pair[0] is None else (other, english)
                raise UserError(f"{shorter} ends after {count:,} lines, and {longer} goes on. Use two aligned files.")
            yield {"translation": dict(zip(("en", language), pair))}


def _lines(path: Path) -> Iterator[str]:
    """A file's lines, which only LF ends: the training corpora have stray CRs that would shift every later pair."""
    with path.open(encoding="utf-8-sig", newline="\n") as file:
        yield from map(str.strip, file)
