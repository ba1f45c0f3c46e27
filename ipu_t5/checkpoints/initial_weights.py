"""The weights that a run began from, and whether those that a later call names are the same."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, Mapping

from ipu_t5.checkpoints import locate, weight_sources
from ipu_t5.checkpoints.history import History
from ipu_t5.checkpoints.manager import BEST, Checkpoint, Step
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager
from ipu_t5.checkpoints.weights import digest_of
from ipu_t5.core import hub
from ipu_t5.core.checks import UNSET, PathLike, local_path
from ipu_t5.core.errors import NotFoundError
from ipu_t5.models.architecture import Architecture

Origin = Mapping[str, Any]  # model_spec, init_checkpoint, commits, first_step, weights and source_run, as JSON values.


def new_origin(spec: PathLike | Architecture | None, initial: PathLike | None, first_step: int) -> dict[str, Any]:
    """Describes a new run's starting weights, from its `model_spec` and `init_checkpoint`."""
    origin: dict[str, Any] = {"first_step": first_step}
    for key, source in (("model_spec", spec), ("init_checkpoint", initial)):
        origin[key] = _pinned(source)
        if isinstance(source, str) and (on_hub := locate.hub_name(source)):
            origin.setdefault("commits", {})[key] = hub.snapshot(on_hub).commit
    if isinstance(name := origin_name(origin), str):
        origin["weights"] = digest(locate.find_checkpoint(name))
        if run := _run_of(name):
            origin["source_run"] = _progress(run)
    return origin


def origin_name(origin: Origin) -> Any:
    """A hub name, a checkpoint's path, an architecture's settings for random weights, or None if it isn't known."""
    return recorded(origin, "init_checkpoint") or recorded(origin, "model_spec")


def recorded(origin: Origin, key: str) -> Any:
    """The "model_spec" or the "init_checkpoint" of a run. A hub name has its commit, if the run recorded one."""
    commit = origin.get("commits", {}).get(key)
    return hub.with_revision(origin[key], commit) if commit else origin.get(key)


def is_recorded_as(source: PathLike, name: object) -> bool:
    """Whether `source` is a `recorded` name. Without a revision, a hub name stands for the commit that the run took."""
    given = locate.hub_name(source)
    if not (given and isinstance(name, str)):
        return portable_name(source) == name
    repository, revision = hub.split_name(given)
    if repository != hub.split_name(name)[0]:
        return False
    return revision is None or given == name or locate.find_checkpoint(given).folder.name == hub.split_name(name)[1]


def portable_name(source: PathLike) -> str:
    """A name that means the same from any working folder."""
    return locate.hub_name(source) or str(local_path(source).absolute())


def began_from(origin: Origin, source: PathLike, step: Step = UNSET) -> bool:
    """Whether `source` holds the weights that the run began from, wherever they lie now.

    The run that they came from counts too, though it may since have trained on, or pruned them.
    """
    name = origin_name(origin)
    if not isinstance(name, str):
        return False
    is_named_again = is_recorded_as(source, name) or portable_name(source) == _run_of(name)
    if is_named_again and step in (UNSET, -1, BEST, origin["first_step"]) and _name_is_enough(origin, source):
        return True
    given = digest(locate.locate_checkpoint(source, step))
    return origin["weights"] == given if "weights" in origin else may_have_weights(name, given)


def may_have_weights(name: str, weights: str) -> bool:
    """Whether a recorded name has these weights. If it has gone, they are taken to have moved."""
    try:
        return digest(locate.locate_checkpoint(name)) == weights
    except NotFoundError:
        return True


def digest(checkpoint: Checkpoint) -> str:
    """A hash of a checkpoint's weights, whatever the form of its files."""
    return _digest(checkpoint, checkpoint.fingerprint())


@functools.lru_cache(maxsize=16)
def _digest(checkpoint: Checkpoint, version: object) -> str:
    """The cached hash. `version` only keys the cache."""
    return digest_of(weight_sources.tensors_of(checkpoint))


def _name_is_enough(origin: Origin, source: PathLike) -> bool:
    """Whether the weights under the run's own name for them can't or needn't be compared."""
    if locate.hub_name(source) or "weights" not in origin or not local_path(source).exists():
        return True
    then = origin.get("source_run")
    if not then or portable_name(source) != _run_of(origin_name(origin)):
        return False
    # The same run has trained on. One that was made again in its place would have had another loss.
    now = _progress(portable_name(source), then["step"])
    return now["step"] > then["step"] and now["loss"] == then["loss"]


def _run_of(name: str) -> str | None:
    """The run folder, if `name` is a checkpoint in one."""
    return str(Path(name).parent) if Path(name).name.startswith("model.ckpt-") else None


def _progress(run: str, step: int | None = None) -> dict[str, Any]:
    """A run's latest step, and its training loss at `step`, by default that one. Pruning leaves the loss on record."""
    latest = max((checkpoint.step for checkpoint in MeshAwareManager(Path(run)).checkpoints()), default=0)
    wanted = ("train", latest if step is None else step)
    losses = [entry["loss"] for entry in History(Path(run)).metrics() if (entry["kind"], entry["step"]) == wanted]
    return {"step": latest, "loss": losses[-1] if losses else None}


def _pinned(source: PathLike | Architecture | None) -> Any:
    """A JSON value for these weights: for a run folder, today's checkpoint in it. A hub name's commit goes apart."""
    if source is None or isinstance(source, Architecture):
        return None if source is None else source.settings()
    if name := locate.hub_name(source):
        return hub.split_name(name)[0]
    return str(locate.locate_checkpoint(source).folder.absolute())
