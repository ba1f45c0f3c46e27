"""Finding a model or vocabulary by the name that a user gives: a path, or a hub name to download."""

from __future__ import annotations

import contextlib
import glob
import re
from pathlib import Path

from ipu_t5.checkpoints import tokenizer_files, weights
from ipu_t5.checkpoints.hub_checkpoint import hub_checkpoint, tokenizer_folder
from ipu_t5.checkpoints.manager import BEST, Checkpoint, CheckpointManager, Step
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager, check_shards_have_index, mesh_checkpoint_at
from ipu_t5.core import hub
from ipu_t5.core.checks import UNSET, PathLike, local_path
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean
from ipu_t5.core.setting_names import setting
from ipu_t5.tokenizers.vocabulary import Vocabulary

_ORIGINAL_T5 = re.compile(r"t5-(small|base|large|3b|11b)(@.+)?")


def locate_checkpoint(source: PathLike, step: Step = UNSET) -> Checkpoint:
    """As `find_checkpoint`, with a hub model's weights downloaded."""
    return find_checkpoint(source, step).with_weights()


def find_checkpoint(source: PathLike, step: Step = UNSET) -> Checkpoint:
    """Finds a run folder's checkpoint at `step`, one checkpoint, a Transformers folder or a hub model.

    The run or the checkpoint may be Mesh's. A hub model's weights wait for `Checkpoint.with_weights`.
    """
    name = hub_name(source)
    checkpoint: Checkpoint | None = hub_checkpoint(name) if name else mesh_checkpoint_at(local_path(source))
    if checkpoint is None:
        folder = _existing(source)
        if MeshAwareManager(folder).checkpoints():
            return MeshAwareManager(folder).find(step)
        if not ((folder / weights.CONFIG_FILE).is_file() or weights.is_peft(folder)):
            check_shards_have_index(folder)
            if any(folder.glob("*.gguf")):
                raise weights.no_weights_error(folder, weights.CONFIG_FILE, [path.name for path in folder.iterdir()])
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
    if name := hub_name(source):
        cached = hub.cached_snapshot(name)
        if cached and (cached.folder / weights.CONFIG_FILE).is_file() and not cached.has(weights.PEFT_CONFIG_FILE):
            return Checkpoint(cached.folder)
        return None
    with contextlib.suppress(NotFoundError):
        return locate_checkpoint(source, -1)
    return None


def locate_vocabulary(source: PathLike) -> Vocabulary:
    """Reads a SentencePiece file, or the vocabulary of a folder or hub model."""
    name = hub_name(source)
    path = tokenizer_folder(name) if name else _existing(source)
    if path.is_file():
        return tokenizer_files.read_sentencepiece(path)
    latest = CheckpointManager(path).latest()
    vocabulary = tokenizer_files.read_vocabulary(latest.folder if latest else path)
    if not vocabulary:
        raise NotFoundError(f"Found no tokenizer files in {source}. Give a SentencePiece file.")
    return vocabulary


def hub_name(source: PathLike) -> str | None:
    """The hub name that a model's name stands for, with any "@revision", or None for a path."""
    if not isinstance(source, str):
        return None
    if _ORIGINAL_T5.fullmatch(source) and not Path(source).exists():
        return f"google-t5/{source}"
    if not hub.is_hub_name(source):
        return None
    # Where there is a folder `runs`, a mistyped `runs/mrcp` is never sent to the network.
    is_mistyped_path = "@" not in source and Path(source).parent.exists() and not hub.cached_snapshot(source)
    return None if is_mistyped_path else source


def at_revision(spec: object, revision: object) -> str:
    """The hub name for one revision of a `model_spec`."""
    if not hub.is_revision(revision):
        raise UserError(f"{setting('revision')} must be a branch, a tag or a commit, such as 'v1.0', not {revision!r}.")
    is_name = isinstance(spec, str) and "@" not in spec and not Path(spec).exists()
    if not (is_name and (name := hub_name(f"{spec}@{revision}"))):
        raise UserError(
            f"{setting('revision')} is for a {setting('model_spec')} that is a hub name, such as 'owner/model', "
            f"and this one is {spec!r:.80}. Give such a name, or set no revision."
        )
    return name


def _existing(source: PathLike) -> Path:
    path = local_path(source)
    if not path.exists():
        check_shards_have_index(path.parent, glob.escape(path.name))
        siblings = [str(path.parent / entry.name) for entry in path.parent.glob("*")]
        hint = did_you_mean(str(path), siblings) or " Check the path, or give a hub name such as google-t5/t5-small."
        raise NotFoundError(f"{path} doesn't exist.{hint}")
    return path
