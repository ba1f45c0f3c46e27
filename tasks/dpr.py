"""Definite Pronoun Resolution (Rahman and Ng 2012), which T5 trains on beside SuperGLUE's few Winograd schemas."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

from ipu_t5 import metrics
from ipu_t5.data import prompts
from ipu_t5.data.prompts import Record
from ipu_t5.data.public_datasets import FileLayout, HubFiles, PublicSplit
from ipu_t5.data.seqio.data_sources import PublicSource, register_public_task
from ipu_t5.data.text_files import read_lines

NAME = "dpr_v001_simple"
_REPOSITORY = "community-datasets/definite_pronoun_resolution"


def register() -> None:
    locations = {
        split: PublicSplit(
            [FileLayout([f"dpr/{split}.c.txt"], _read)], HubFiles(_REPOSITORY, f"plain_text/{split}"), rows
        )
        for split, rows in (("train", 1322), ("test", 564))
    }
    source = PublicSource(locations, prompts.definite_pronoun_resolution_simple)
    register_public_task(["dpr", NAME], source, [metrics.accuracy])


def _read(path: Path) -> Iterator[Record]:
    lines = [line.strip() for line in read_lines(path) if line.strip()]
    for start in range(0, len(lines), 4):
        sentence, pronoun, listed, referent = lines[start : start + 4]
        candidates = [candidate.strip() for candidate in listed.split(",")]
        yield {"sentence": sentence, "pronoun": pronoun, "candidates": candidates, "label": candidates.index(referent)}
