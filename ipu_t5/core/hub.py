"""Files from the Hugging Face hub. What is in the cache is used without asking the network.

Files are fetched one by one. `snapshot_download` would ask for the repository's listing even if the files are cached,
and can't prefer one format of weights to another.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Sequence

from ipu_t5.core.errors import NotFoundError, first_line

T5_SMALL = "google-t5/t5-small"

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class NotInRepositoryError(NotFoundError):
    """The hub answered, and the repository has no such file."""


def is_hub_name(name: object) -> bool:
    """Whether `name` is a string like "owner/model" that is neither a local path nor the name of a model's file."""
    if not isinstance(name, str) or not _REPOSITORY.fullmatch(name) or Path(name).exists():
        return False
    return not name.endswith((".json", ".model")) and "model.ckpt" not in name


def cached(repository: str, file_name: str, repo_type: str = "model") -> Path | None:
    """A file's path in the cache, or None. It makes no request."""
    entry = _cache_entry(repository, file_name, repo_type)
    return Path(entry) if isinstance(entry, str) else None


def fetch(repository: str, alternatives: Sequence[str], repo_type: str = "model") -> Path:
    """Returns the first of the `alternatives` that is cached, or else the first that can be downloaded."""
    for file_name in alternatives:
        if path := cached(repository, file_name, repo_type):
            return path
    errors = []
    for file_name in alternatives:
        try:
            return download(repository, file_name, repo_type=repo_type)
        except NotFoundError as error:
            errors.append(error)
    raise errors[0]


def fetch_optional(repository: str, file_name: str) -> Path | None:
    """Fetches a model's file, or returns None if the repository is known to lack it. A failed connection raises."""
    from huggingface_hub import _CACHED_NO_EXIST  # Public, despite its name.

    if _cache_entry(repository, file_name, "model") is _CACHED_NO_EXIST:
        return None
    try:
        return fetch(repository, [file_name])
    except NotInRepositoryError:
        return None


def download(repository: str, file_name: str, **options: Any) -> Path:
    """Calls `hf_hub_download` with its `options`. An error's message is a clause, for the caller's own sentence."""
    import huggingface_hub
    from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

    endpoint = os.environ.get("HF_ENDPOINT")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file_name, endpoint=endpoint, **options))
    except Exception as error:  # Besides its own errors, it passes on those of requests, httpx or Xet, by version.
        is_absent = isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError)
        kind = NotInRepositoryError if is_absent else NotFoundError
        reason = f"{type(error).__name__}: {first_line(error)[:100]}"
        raise kind(f"the Hugging Face hub didn't supply {repository}/{file_name} ({reason})") from error


def _cache_entry(repository: str, file_name: str, repo_type: str) -> object:
    """A path as a string, the cache's mark for a file that doesn't exist, or None."""
    import huggingface_hub
    from huggingface_hub.utils import HFValidationError

    try:
        return huggingface_hub.try_to_load_from_cache(repository, file_name, repo_type=repo_type)
    except HFValidationError:  # Not a valid repository name.
        return None
