"""The weights that a run began from, and whether those that a later call names are the same."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any, Mapping

from ipu_t5.checkpoints import locate, sources
from ipu_t5.checkpoints.run import BEST, Checkpoint, Step
from ipu_t5.errors import NotFoundError
from ipu_t5.network.architecture import Architecture
from ipu_t5.settings import UNSET, PathLike, local_path

Origin = Mapping[str, Any]  # model_spec, init_checkpoint, first_step and weights, as JSON values.


def new_origin(spec: PathLike | Architecture | None, initial: PathLike | None, first_step: int) -> dict[str, Any]:
    origin = {"model_spec": _pinned(spec), "init_checkpoint": _pinned(initial), "first_step": first_step}
    if isinstance(name := name_of(origin), str):
        origin["weights"] = digest(locate.locate_checkpoint(name))
    return origin


def name_of(origin: Origin) -> Any:
    """A hub name, a checkpoint's path, an architecture's settings for random weights, or None if it isn't known."""
    return origin.get("init_checkpoint") or origin.get("model_spec")


def portable_name(source: PathLike) -> str:
    """A name that means the same from any working folder."""
    return locate.hub_name(source) or str(local_path(source).absolute())


def began_from(origin: Origin, source: PathLike, step: Step = UNSET) -> bool:
    """Whether `source` holds the weights that the run began from, wherever they lie now.

    The run that they came from counts too, though it may since have trained on, or pruned them.
    """
    name = name_of(origin)
    if not isinstance(name, str):
        return False
    is_its_step = step in (UNSET, -1, BEST, origin["first_step"])
    if is_its_step and locate.hub_name(source) == name:
        return True
    is_its_run = Path(name).name.startswith("model.ckpt-") and portable_name(source) == str(Path(name).parent)
    if is_its_step and (is_its_run or portable_name(source) == name):
        found = _if_there(name)
        return found is None or origin.get("weights") in (None, digest(found))
    given = digest(locate.locate_checkpoint(source, step))
    if "weights" in origin:
        return origin["weights"] == given
    found = _if_there(name)
    return found is None or digest(found) == given  # With nothing left to compare, they are taken to have moved.


def digest(checkpoint: Checkpoint) -> str:
    """Of its weights' values, whatever the form of its files."""
    return _digest(checkpoint, checkpoint.fingerprint())


@functools.lru_cache(maxsize=16)
def _digest(checkpoint: Checkpoint, version: Any) -> str:
    total = hashlib.sha256()
    for name, tensor in sorted(sources.tensors_of(checkpoint).items()):
        total.update(f"{name}{list(tensor.shape)}".encode())
        total.update(tensor.float().contiguous().numpy().data)
    return f"sha256:{total.hexdigest()}"


def _if_there(name: str) -> Checkpoint | None:
    with contextlib.suppress(NotFoundError):
        return locate.locate_checkpoint(name)
    return None


def _pinned(source: PathLike | Architecture | None) -> Any:
    """A JSON value that will always mean these weights: for a run folder, today's checkpoint in it."""
    if source is None or isinstance(source, Architecture):
        return source and source.settings()
    return locate.hub_name(source) or str(locate.locate_checkpoint(source).folder.absolute())
