"""SQuAD v1.1 (Rajpurkar et al. 2016)."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Iterator

from ipu_t5 import metrics
from ipu_t5.data import postprocessors, prompts
from ipu_t5.data.public_datasets import FileLayout, HubFiles, PublicSplit
from ipu_t5.data.seqio.data_sources import PublicSource, register_public_task


def register() -> None:
    locations = {
        split: PublicSplit(
            [FileLayout([f"squad/{file}"], _read)], HubFiles("rajpurkar/squad", f"plain_text/{split}"), rows
        )
        for split, file, rows in (("train", "train-v1.1.json", 87599), ("validation", "dev-v1.1.json", 10570))
    }
    for name, version, include_context in (
        ("squad", "allanswers", True),
        ("squad_context_free", "context_free", False),
    ):
        source = PublicSource(locations, functools.partial(prompts.squad, include_context=include_context))
        published = functools.partial(metrics.squad, tokenizer="ascii")
        register_public_task([name, f"squad_v010_{version}"], source, [published], postprocessors.qa)


def _read(path: Path) -> Iterator[prompts.Record]:
    for article in json.loads(path.read_bytes())["data"]:
        for paragraph in article["paragraphs"]:
            for question in paragraph["qas"]:
                answers = {"text": [answer["text"] for answer in question["answers"]]}
                yield {"context": paragraph["context"], "question": question["question"], "answers": answers}
