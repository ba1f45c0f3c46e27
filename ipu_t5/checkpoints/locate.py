"""Finding a model or vocabulary by the name that a user gives: a path, or a hub name to download."""

from __future__ import annotations

import contextlib
import glob
import re
from pathlib import Path

from ipu_t5.checkpoints import tokenizer_files, weights
from ipu_t5.checkpoints.attachments import OWN_FILES, OWN_FILES_KEY
from ipu_t5.checkpoints.manager import BEST, Checkpoint, CheckpointManager, Step
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager, check_shards_have_index, mesh_checkpoint_at
from ipu_t5.core import hub
from ipu_t5.core.checks import UNSET, PathLike, local_path
from ipu_t5.core.errors import NotFoundError, did_you_mean
from ipu_t5.core.json_files import read_json
from ipu_t5.tokenizers.vocabulary import Vocabulary

_ORIGINAL_T5 = re.compile(r"t5-(small|base|large|3b|11b)")


def locate_checkpoint(source: PathLike, step: Step = UNSET) -> Checkpoint:
    """Finds a run folder's checkpoint at `step`, one checkpoint, a Transformers folder or a hub model.

    The run or the checkpoint may be Mesh's.
    """
    repository = hub_name(source)
    checkpoint: Checkpoint | None = None if repository else mesh_checkpoint_at(local_path(source))
    if checkpoint is None:
        folder = _download_model(repository) if repository else _existing(source)
        if MeshAwareManager(folder).checkpoints():
            return MeshAwareManager(folder).find(step)
        if not ((folder / weights.CONFIG_FILE).is_file() or weights.is_peft(folder)):
            check_shards_have_index(folder)
            raise NotFoundError(
                f"{folder} holds no model. Give a run folder, one of its model.ckpt-<step> checkpoints, "
                f"or a Transformers folder with a {weights.CONFIG_FILE}."
            )
        checkpoint = Checkpoint.at(folder)
    if step == BEST:
        raise NotFoundError(f"{source} holds one model, and only a run's folder has a best. Leave out the step.")
    if step not in (UNSET, -1, checkpoint.step):
        raise NotFoundError(f"{source} holds one model, at step {checkpoint.step}, not {step}. Leave out the step.")
    return checkpoint


def cached_config(source: PathLike) -> Checkpoint | None:
    """A model whose architecture, though perhaps not its weights, can be read without a download."""
    repository = hub_name(source)
    if repository:
        config = hub.cached(repository, weights.CONFIG_FILE)
        return Checkpoint(config.parent) if config else None
    with contextlib.suppress(NotFoundError):
        return locate_checkpoint(source, -1)
    return None


def locate_vocabulary(source: PathLike) -> Vocabulary:
    """Reads a SentencePiece file, or the vocabulary of a folder or hub model."""
    repository = hub_name(source)
    if repository:
        _download_config(repository)
    path = _download_vocabulary(repository) if repository else _existing(source)
    if path and path.is_file():
        return tokenizer_files.read_sentencepiece(path)
    vocabulary = None
    if path:
        latest = CheckpointManager(path).latest()
        vocabulary = tokenizer_files.read_vocabulary(latest.folder if latest else path)
    if not vocabulary:
        raise NotFoundError(
            f"Found no {' or '.join(tokenizer_files.PIECE_FILES)} in {source}. Give a SentencePiece file."
        )
    return vocabulary


def hub_name(source: PathLike) -> str | None:
    """The hub repository that a model's name stands for, or None for a path."""
    if not isinstance(source, str):
        return None
    if _ORIGINAL_T5.fullmatch(source) and not Path(source).exists():
        return f"google-t5/{source}"
    if not hub.is_hub_name(source):
        return None
    # Where there is a folder `runs`, a mistyped `runs/mrcp` is never sent to the network.
    is_mistyped_path = Path(source).parent.exists() and not hub.cached(source, weights.CONFIG_FILE)
    return None if is_mistyped_path else source


def _existing(source: PathLike) -> Path:
    path = local_path(source)
    if not path.exists():
        check_shards_have_index(path.parent, glob.escape(path.name))
        siblings = [str(path.parent / entry.name) for entry in path.parent.glob("*")]
        hint = did_you_mean(str(path), siblings) or " Check the path, or give a hub name such as google-t5/t5-small."
        raise NotFoundError(f"{path} doesn't exist.{hint}")
    return path


def _download_config(repository: str) -> Path:
    try:
        return hub.fetch(repository, [weights.CONFIG_FILE])
    except NotFoundError as error:
        raise NotFoundError(
            f"There is no folder {repository}, and {error}. Check the name and the connection, or give a folder."
        ) from None


def _download_model(repository: str) -> Path:
    config = _download_config(repository)
    weights.read_architecture(config.parent)  # Refuses another kind of model before its weights are downloaded.
    try:
        weight_file = hub.fetch(repository, weights.WEIGHT_FILES)
        for name in weights.shard_names(weight_file):
            hub.fetch(repository, [name])
        for name in set(read_json(config).get(OWN_FILES_KEY, ())) & set(OWN_FILES):
            hub.fetch_optional(repository, name)  # Transformers keeps the key when it saves a model, but not the file.
    except NotFoundError as error:
        raise NotFoundError(f"Can't load {repository}: {error}. Check the connection, or give a folder.") from None
    _download_vocabulary(repository)
    return weight_file.parent


def _download_vocabulary(repository: str) -> Path | None:
    """Downloads the tokenizer files that there are: some models have no piece file (ByT5), and some no config."""
    folder = None
    with contextlib.suppress(NotFoundError):
        folder = hub.fetch(repository, [tokenizer_files.TOKENIZER_CONFIG_FILE]).parent
    if not (folder and tokenizer_files.is_byte_tokenizer(folder)):
        with contextlib.suppress(NotFoundError):
            folder = hub.fetch(repository, tokenizer_files.PIECE_FILES).parent
    return folder
