"""The Hugging Face hub: one commit's files, the cache that serves them offline, and uploads.

A model's name is "owner/model", or "owner/model@revision" for a branch, a tag or a commit. One request turns it into a
commit and its list of files, which are then fetched one by one, so that the weights can come last.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Collection, Iterator, Sequence

from ipu_t5.core.atomic_files import atomic_file
from ipu_t5.core.errors import NotFoundError, UserError, first_line
from ipu_t5.core.logging import log

T5_SMALL = "google-t5/t5-small"

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTINGS = ".ipu_t5_listings"  # In a repository's cache, which by itself can't say that a file doesn't exist.
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"

_resolved: ContextVar[dict[str, Snapshot] | None] = ContextVar("resolved", default=None)


def is_hub_name(name: object) -> bool:
    """Whether `name` is a string like "owner/model" that is neither a local path nor the name of a model's file."""
    if not isinstance(name, str):
        return False
    repository, revision = split_name(name)
    if not _REPOSITORY.fullmatch(repository) or not (revision is None or is_revision(revision)) or Path(name).exists():
        return False
    return not repository.endswith((".json", ".model")) and "model.ckpt" not in name


def is_revision(revision: object) -> bool:
    """Whether it has the form of a branch, a tag or a commit."""
    return isinstance(revision, str) and bool(_REVISION.fullmatch(revision))


def split_name(name: str) -> tuple[str, str | None]:
    """A hub name's repository and revision."""
    repository, at, revision = name.partition("@")
    return repository, revision if at else None


def with_revision(name: str, revision: str | None) -> str:
    """The inverse of `split_name`."""
    return f"{name}@{revision}" if revision else name


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One commit of a model's repository, and its folder in the cache, which holds the files fetched so far."""

    repository: str
    revision: str  # As it was asked for.
    commit: str
    folder: Path
    listing: frozenset[str] | None  # None offline, for a commit that some other program cached.

    @property
    def name(self) -> str:
        """A name that will always mean these files."""
        return with_revision(self.repository, self.commit)

    def has(self, file_name: str) -> bool:
        """Whether the commit is known to have the file."""
        return (self.folder / file_name).is_file() if self.listing is None else file_name in self.listing

    def lacks(self, file_name: str) -> bool:
        """Whether the commit is known not to have the file."""
        if self.listing is None:
            return (self.folder.parent.parent / ".no_exist" / self.commit / file_name).exists()
        return file_name not in self.listing

    def fetch(self, file_name: str) -> Path:
        """The file's path in `folder`. It is downloaded unless it is there."""
        path = self.folder / file_name
        return path if path.is_file() else download(self.repository, file_name, revision=self.commit)

    def keep_for_offline_use(self, replace: bool) -> None:
        """Has the cache answer for the branch or tag with this commit. Without `replace`, an earlier one stays."""
        ref = self.folder.parent.parent / "refs" / self.revision
        if self.revision != self.commit and (replace or not ref.exists()):
            _write_to_cache(ref, self.commit)


@contextlib.contextmanager
def remembering(resolved: dict[str, Snapshot]) -> Iterator[None]:
    """Within it, a name means the commit that it has in `resolved`, or is added there. So it is asked for once."""
    token = _resolved.set(resolved)
    try:
        yield
    finally:
        _resolved.reset(token)


def snapshot(name: str) -> Snapshot:
    """The commit that a name means now. If the hub doesn't answer, it is the one that the name last meant."""
    resolved = _resolved.get()
    if resolved is None:
        return _resolve(name)
    return resolved[name] if name in resolved else resolved.setdefault(name, _resolve(name))


def cached_snapshot(name: str) -> Snapshot | None:
    """The commit that a name last meant, or None. It makes no request."""
    repository, revision = split_name(name)
    cache = _cache_folder(repository)
    commit = revision = revision or "main"
    with contextlib.suppress(OSError):
        commit = (cache / "refs" / revision).read_text().strip()
    folder = cache / "snapshots" / commit
    if not (_COMMIT.fullmatch(commit) and folder.is_dir()):
        return None
    listing = None
    with contextlib.suppress(OSError, ValueError):
        listing = frozenset(json.loads((cache / _LISTINGS / commit).read_text()))
    return Snapshot(repository, revision, commit, folder, listing)


def cached_commits(repository: str) -> list[str]:
    """The commits of which the cache has any file, the last downloaded first."""
    folders = (_cache_folder(repository) / "snapshots").glob("*")
    return [folder.name for folder in sorted(folders, key=lambda folder: -folder.stat().st_mtime)]


def commits(repository: str) -> list[str]:
    """The commits of the main branch, newest first."""
    with _errors(f"didn't supply the history of {repository}"):
        return [commit.commit_id for commit in _api().list_repo_commits(repository)]


def fetch(repository: str, alternatives: Sequence[str]) -> Path:
    """The first of the `alternatives` that is cached, or else can be downloaded. It is for files that never change."""
    cached = cached_snapshot(repository)
    for file_name in alternatives:
        if cached and (cached.folder / file_name).is_file():
            return cached.folder / file_name
    for file_name in alternatives[:-1]:
        with contextlib.suppress(NotFoundError):
            return download(repository, file_name)
    return download(repository, alternatives[-1])


def download(name: str, file_name: str, **options: Any) -> Path:
    """Calls `hf_hub_download` with its `options`. An error's message is a clause, for the caller's own sentence."""
    import huggingface_hub

    repository, revision = split_name(name)
    options = {"revision": revision, **options} if revision else options
    with _errors(f"didn't supply {repository}/{file_name}"):
        return Path(huggingface_hub.hf_hub_download(repository, file_name, endpoint=_endpoint(), **options))


def check_upload_name(argument: str, name: object) -> str:
    """Checks for the name of a repository to upload to: "owner/model", or "model" for the user's own."""
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    with contextlib.suppress(HFValidationError):
        if isinstance(name, str):
            validate_repo_id(name)
            return name
    raise UserError(f"{argument} must be a repository's name, such as 'your-name/model', not {name!r}.")


def upload(
    folder: Path,
    names: Collection[str],
    is_obsolete: Callable[[str], bool],
    repository: str,
    private: bool,
    message: str,
    token: str | None = None,
) -> str:
    """Commits these files of `folder` to a repository, deletes its obsolete others, and returns the commit's address.

    `private` is for a repository that has to be made. One that exists stays as it is.
    """
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    try:
        with _errors(f"didn't take {repository}", is_upload=True):
            api = _api(token)
            repository = api.create_repo(repository, private=private, exist_ok=True).repo_id
            info = api.model_info(repository)
            there = {file.rfilename for file in info.siblings or ()}
            operations = [
                *(CommitOperationDelete(name) for name in sorted(there - set(names)) if is_obsolete(name)),
                *(CommitOperationAdd(name, os.fspath(folder / name)) for name in sorted(names)),
            ]
            commit = api.create_commit(repository, operations, commit_message=message)
    except NotFoundError as error:
        raise UserError(f"The model is saved in {folder}, but {error}. Correct that, and push it again.") from None
    log.info(f"Pushed to {repository}, which is {'private' if info.private else 'public'}, as commit {commit.oid}.")
    return commit.commit_url


def _resolve(name: str) -> Snapshot:
    from huggingface_hub import constants

    repository, revision = split_name(name)
    cached = cached_snapshot(name)
    if cached and (constants.HF_HUB_OFFLINE or (cached.commit == revision and cached.listing is not None)):
        return cached
    try:
        with _errors(f"didn't supply {name}"):
            info = _api().model_info(repository, revision=revision or "main", timeout=constants.HF_HUB_ETAG_TIMEOUT)
            if not _COMMIT.fullmatch(info.sha or ""):
                raise ValueError("Its answer names no commit.")
    except NotFoundError as error:
        if not cached:
            raise
        log.warning(f"Using the cache's commit {cached.commit}, since {error}.")
        return cached
    cache = _cache_folder(repository)
    files = sorted(file.rfilename for file in info.siblings or ())
    _write_to_cache(cache / _LISTINGS / info.sha, json.dumps(files))
    return Snapshot(repository, revision or "main", info.sha, cache / "snapshots" / info.sha, frozenset(files))


def _cache_folder(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{repository.replace('/', '--')}"


def _write_to_cache(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # A cache may be read-only.
        if not path.is_file() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(path) as temporary:
                temporary.write_text(text)


def _endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT")


def _api(token: str | None = None) -> Any:
    from huggingface_hub import HfApi, constants

    if constants.HF_HUB_OFFLINE:
        raise ConnectionError("HF_HUB_OFFLINE is set.")
    return HfApi(endpoint=_endpoint(), token=token)


@contextlib.contextmanager
def _errors(failure: str, is_upload: bool = False) -> Iterator[None]:
    """Turns the client's errors into a clause that begins "the Hugging Face hub"."""
    try:
        yield
    except Exception as error:  # Besides its own errors, it passes on those of requests, httpx or Xet, by version.
        raise NotFoundError(f"the Hugging Face hub {failure} ({_reason(error, is_upload)})") from error


def _reason(error: BaseException, is_upload: bool) -> str:
    from huggingface_hub import utils

    if isinstance(error, utils.LocalEntryNotFoundError) and error.__cause__:  # It only says that the cache lacks it.
        error = error.__cause__
    is_denied = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
    if is_upload and (is_denied or type(error).__name__ == "LocalTokenNotFoundError"):
        return f"you need a token that may write there: {_LOG_IN}"
    if isinstance(error, utils.GatedRepoError):
        return f"it is gated: accept its terms on its page, and {_LOG_IN}"
    if isinstance(error, utils.RepositoryNotFoundError):
        return f"it doesn't exist, or is private: for a private one, {_LOG_IN}"
    if isinstance(error, utils.RevisionNotFoundError):
        return "it has no such revision: give one of its branches, tags or commits"
    if is_denied:
        return f"access was denied: if the repository is gated or private, {_LOG_IN}"
    return f"{type(error).__name__}: {re.sub(r' [(]Request ID.*', '', first_line(error))[:200]}"
