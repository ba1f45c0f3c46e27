"""T5's unsupervised objectives over the .txt files in the data folder's text/."""

from __future__ import annotations

from pathlib import Path

from ipu_t5.core.errors import NotFoundError
from ipu_t5.data import public_datasets
from ipu_t5.data.seqio.data_sources import CorpusSource, is_registered, register_corpus_task
from ipu_t5.data.seqio.span_denoising import OBJECTIVE_PREPROCESSORS

_VALIDATION_FRACTION = 0.02


def register() -> None:
    for objective, preprocessor in OBJECTIVE_PREPROCESSORS.items():
        if not is_registered(name := f"text_{objective}"):
            source = CorpusSource(["train"], _paths, _VALIDATION_FRACTION)
            register_corpus_task(name, source, preprocessor)


def _paths(split: str) -> list[Path]:
    folder = public_datasets.data_dir()
    if not folder or not (folder / "text").is_dir():
        raise NotFoundError(
            f"Found no folder text/ under {public_datasets.DATA_DIR_VARIABLE} ({folder or 'not set'}). "
            "Put .txt files there, or name your own with ipu_t5.add_unsupervised_task."
        )
    return [folder / "text"]
