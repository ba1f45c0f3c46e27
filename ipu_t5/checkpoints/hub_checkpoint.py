"""A model on the Hugging Face hub, whose weights are downloaded only once all else about it has been accepted."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Iterator

from ipu_t5.checkpoints import tokenizer_files, weights
from ipu_t5.checkpoints.attachments import OWN_FILES, OWN_FILES_KEY
from ipu_t5.checkpoints.manager import Checkpoint
from ipu_t5.core import hub
from ipu_t5.core.errors import NotFoundError


@dataclasses.dataclass(frozen=True)
class HubCheckpoint(Checkpoint):
    """One commit of a hub model. Its folder has every file but the weights, which `with_weights` adds."""

    snapshot: hub.Snapshot = dataclasses.field(default=None, compare=False)  # type: ignore[assignment]
    weight_file: str = ""

    def fingerprint(self) -> tuple[Path, int, int]:
        return self.folder, 0, 0  # A commit never changes.

    def with_weights(self) -> HubCheckpoint:
        with _download_errors(self.snapshot):
            for name in weights.shard_names(self.snapshot.fetch(self.weight_file)):
                self.snapshot.fetch(name)
        self.snapshot.keep_for_offline_use(replace=True)
        return self


def hub_checkpoint(name: str) -> HubCheckpoint:
    """The model or PEFT adapter that a hub name means. One whose config ipu_t5 can't follow is refused."""
    return _checkpoint(_snapshot(name))


def pinned_hub_name(name: str) -> str:
    """A hub name with the commit that it means now."""
    return _snapshot(name).name


def tokenizer_folder(name: str) -> Path:
    """A folder with all the tokenizer files of a hub repository, whatever kind of model it holds."""
    snapshot = _snapshot(name)
    with _download_errors(snapshot):
        if snapshot.has(weights.CONFIG_FILE):  # It may name the tokenizer's class.
            snapshot.fetch(weights.CONFIG_FILE)
        _fetch_tokenizer(snapshot)
    return snapshot.folder


def _snapshot(name: str) -> hub.Snapshot:
    try:
        return hub.snapshot(name)
    except NotFoundError as error:
        raise NotFoundError(
            f"There is no folder {name}, and {error}. Check the name and the connection, or give a folder."
        ) from None


@functools.lru_cache(maxsize=32)  # A `Model` keeps its snapshot, and asks again at each call.
def _checkpoint(snapshot: hub.Snapshot) -> HubCheckpoint:
    is_adapter = weights.holds_peft_adapter(snapshot.has, snapshot.repository)
    candidates: tuple[str, ...] = weights.PEFT_WEIGHT_FILES
    with _download_errors(snapshot):
        if is_adapter:
            snapshot.fetch(weights.PEFT_CONFIG_FILE)
            own_files = {*filter(snapshot.has, (weights.PEFT_FINGERPRINT_FILE, *OWN_FILES))}
        elif not snapshot.lacks(weights.CONFIG_FILE):
            snapshot.fetch(weights.CONFIG_FILE)
    if not is_adapter:
        if snapshot.lacks(weights.CONFIG_FILE):
            raise weights.no_weights_error(snapshot.repository, weights.CONFIG_FILE, snapshot.listing or ())
        weights.read_architecture(snapshot.folder)  # Refuses another kind of model.
        weights.check_has_decoder(snapshot.folder)
        candidates = weights.whole_weight_files(snapshot.folder)
        # Transformers keeps the key when it saves a model, but not the files.
        listed = weights.read_config(snapshot.folder).get(OWN_FILES_KEY) or ()
        own_files = {name for name in OWN_FILES if name in listed and not snapshot.lacks(name)}
    possible = [name for name in candidates if snapshot.has(name)] or [n for n in candidates if not snapshot.lacks(n)]
    if not possible:
        raise weights.no_weights_error(snapshot.repository, candidates[0], snapshot.listing or ())
    weights.check_can_open(Path(snapshot.repository, possible[0]))
    with _download_errors(snapshot):
        for name in sorted({*own_files, *filter(snapshot.has, [weights.GENERATION_CONFIG_FILE])}):
            snapshot.fetch(name)
        _fetch_tokenizer(snapshot, is_optional=is_adapter)
    return HubCheckpoint(snapshot.folder, 0, snapshot, possible[0])


def _fetch_tokenizer(snapshot: hub.Snapshot, is_optional: bool = False) -> None:
    names = [name for name in tokenizer_files.FILES if snapshot.has(name)]
    if not (names or is_optional or snapshot.lacks(tokenizer_files.TOKENIZER_CONFIG_FILE)):
        names = [tokenizer_files.TOKENIZER_CONFIG_FILE]  # The cache has no tokenizer, but the repository may.
    for name in names:
        snapshot.fetch(name)
    snapshot.keep_for_offline_use(replace=False)


@contextlib.contextmanager
def _download_errors(snapshot: hub.Snapshot) -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise NotFoundError(
            f"Can't load {snapshot.repository}: {error}. Check the connection, or give a folder."
        ) from None
