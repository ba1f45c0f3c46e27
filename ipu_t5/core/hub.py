"""Files from the Hugging Face hub. What is in the cache is used without asking the network."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Sequence

from ipu_t5.core.errors import NotFoundError, first_line

T5_SMALL = "google-t5/t5-small"


def cached(repository: str, file_name: str, repo_type: str = "model") -> Path | None:
    import huggingface_hub

    try:
        path = huggingface_hub.try_to_load_from_cache(repository, file_name, repo_type=repo_type)
    except ValueError:  # Not a valid repository name.
        return None
    return Path(path) if isinstance(path, str) else None


def fetch(repository: str, alternatives: Sequence[str], repo_type: str = "model") -> Path:
    """Returns the first of the `alternatives` that is cached, or else the first that can be downloaded."""
    import huggingface_hub

    for file_name in alternatives:
        if path := cached(repository, file_name, repo_type):
            return path
    reasons = []
    for file_name in alternatives:
        try:
            endpoint = os.environ.get("HF_ENDPOINT")
            return Path(huggingface_hub.hf_hub_download(repository, file_name, repo_type=repo_type, endpoint=endpoint))
        except Exception as error:  # The hub's client raises several unrelated types, which vary with its version.
            reasons.append(f"{type(error).__name__}: {first_line(error)[:100]}")
    raise NotFoundError(f"the Hugging Face hub didn't supply {repository}/{alternatives[0]} ({reasons[0]})")
