"""The models and vocabularies that Google released under gs://t5-data, and their equivalents on the hub."""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

from ipu_t5.core import hub
from ipu_t5.core.checks import PathLike
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log

DEFAULT_VOCABULARY = "gs://t5-data/vocabs/cc_all.32000/sentencepiece.model"

_MODEL_PATH = re.compile(r"gs://t5-data/pretrained_models/(.+?)/*(?:model\.ckpt-(\d+)(?:\.meta|\.index)?)?")
# The repository, and the sentinels that Google's file has and the hub's lacks.
_VOCABULARIES = {
    DEFAULT_VOCABULARY: (hub.T5_SMALL, 0),
    "gs://t5-data/vocabs/cc_all.32000.100extra/sentencepiece.model": (hub.T5_SMALL, 100),
    "gs://t5-data/vocabs/mc4.250000.100extra/sentencepiece.model": ("google/mt5-small", 0),
}


class ReleasedModel(NamedTuple):
    """A released model's repository on the hub, the step that it holds, and its size's gin file."""

    repository: str
    step: int
    gin_file: str


_FINAL_STEPS = {"small": 1_000_000, "base": 999_900, "large": 1_000_700, "3B": 1_000_000, "11B": 1_000_000}
_MODELS = {
    size: ReleasedModel(f"google-t5/t5-{size.lower()}", step, f"models/t5.1.0.{size}.gin")
    for size, step in _FINAL_STEPS.items()
}
for _size in ("small", "base", "large", "xl", "xxl"):
    _file = f"models/t5.1.1.{_size}.gin"
    _MODELS[f"t5.1.1.{_size}"] = ReleasedModel(f"google/t5-v1_1-{_size}", 1_000_000, _file)
    _MODELS[f"t5.1.1.lm100k.{_size}"] = ReleasedModel(f"google/t5-{_size}-lm-adapt", 1_100_000, _file)
    _MODELS[f"mt5/{_size}"] = ReleasedModel(f"google/mt5-{_size}", 1_000_000, _file)


def is_in_cloud(path: object) -> bool:
    return isinstance(path, (str, os.PathLike)) and os.fspath(path).startswith("gs:/")


def released_model(path: PathLike, step: int | str = -1) -> ReleasedModel | None:
    """The released model at a gs:// path, or None for a local path. Any other path in the cloud is refused."""
    if not is_in_cloud(path):
        return None
    match = _MODEL_PATH.fullmatch(_url(path))
    if not match or match[1] not in _MODELS:
        raise UserError(
            f"{_url(path)} is in cloud storage, which ipu_t5 doesn't open, and has no known equivalent on the hub. "
            "Copy it to this machine, as with `gcloud storage cp -r`, and give that path."
        )
    model = _MODELS[match[1]]
    if (int(match[2]) if match[2] else step) not in (-1, model.step):
        raise UserError(
            f"The hub's {model.repository} is step {model.step} of {_url(path)}, not step {match[2] or step}. "
            "Use that step, or copy the checkpoint to this machine and give its path."
        )
    log_once(f"Using the hub's {model.repository} in place of gs://t5-data/pretrained_models/{match[1]}.")
    return model


def released_vocabulary(path: PathLike) -> tuple[PathLike, int]:
    """Returns a path, and the sentinels to add to it. One that isn't a released vocabulary's comes back as it is."""
    if not is_in_cloud(path) or _url(path) not in _VOCABULARIES:
        return path, 0
    repository, sentinels = _VOCABULARIES[_url(path)]
    log_once(f"Using the vocabulary of the hub's {repository} in place of {_url(path)}.")
    return str(hub.fetch(repository, ["spiece.model"])), sentinels


@functools.lru_cache(maxsize=None)
def log_once(message: str) -> None:
    """Logs a message once in a process."""
    log.info(message)


def _url(path: PathLike) -> str:
    return re.sub("^gs:/+", "gs://", os.fspath(path))  # pathlib drops a slash.
