"""A Mesh TensorFlow checkpoint, and run folders that hold them."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, Iterator

import torch
from torch import Tensor

from ipu_t5.checkpoints import weights
from ipu_t5.checkpoints.gin_parser import OPERATIVE_CONFIG_FILE, read_bindings
from ipu_t5.checkpoints.manager import Checkpoint, CheckpointManager
from ipu_t5.checkpoints.mesh.architecture import (
    DROPOUT_RATES,
    bound_values,
    disagreements,
    settings_from_gin,
    settings_from_shapes,
)
from ipu_t5.checkpoints.mesh.variables import Variables, index_file, is_transposed, parameter_name, variable_names
from ipu_t5.core.checks import PathLike, local_path
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.setting_names import setting
from ipu_t5.models.architecture import Architecture
from ipu_t5.models.t5 import T5

_STEP = re.compile(r"model\.ckpt-(\d+)")
_FILE_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
_RUN_FROM = "run-from-"
_GLOBAL_STEP = "global_step"
_SLOT = re.compile(r".+(_slot_(v|vr|vc|m)|/adam_[mv])")


@dataclasses.dataclass(frozen=True)
class MeshCheckpoint(Checkpoint):
    """A Mesh TensorFlow checkpoint. Its `folder` is the prefix that its files share, such as `run/model.ckpt-1000`."""

    def state(self) -> dict[str, Any]:
        return {}

    def is_gone(self) -> bool:
        return not os.path.lexists(index_file(self.folder))

    def fingerprint(self) -> tuple[Path, int, int]:
        stat = index_file(self.folder).stat()
        return self.folder.resolve(), stat.st_ino, stat.st_mtime_ns

    def architecture(self) -> Architecture:
        """The architecture, from the tensors' shapes, and for what those don't show, from the gin file beside them."""
        config = self.folder.with_name(OPERATIVE_CONFIG_FILE)
        bindings = read_bindings(config)
        bound = settings_from_gin(bindings)
        actual = settings_from_shapes(self._shapes(), str(index_file(self.folder)))
        if bound.get("feed_forward_proj", "").startswith("gated") == actual["feed_forward_proj"].startswith("gated"):
            actual["feed_forward_proj"] = bound.get("feed_forward_proj", actual["feed_forward_proj"])
        if differences := disagreements(bound, actual):
            raise UserError(
                f"{config} doesn't describe {self.folder}: {differences}. "
                "Put that model's own gin file there, or move this one away to go by the tensors' shapes."
            )
        rates = [binding.value for binding in bound_values(bindings, DROPOUT_RATES)]
        return Architecture(**{**bound, **actual}).with_dropout(max(rates, default=None))

    def tensors(self) -> dict[str, Tensor]:
        """The weights in float32, under our names. One that a T5 doesn't have keeps Mesh's."""
        settings_from_gin(read_bindings(self.folder.with_name(OPERATIVE_CONFIG_FILE)))  # Refuses another kind of model.
        variables = Variables(self.folder)
        return {parameter_name(name): _oriented(variables.tensor(name), name) for name in _weight_names(variables)}

    def network(self, dropout_rate: float | None) -> T5:
        network = T5(self.architecture().with_dropout(dropout_rate))
        variables = Variables(self.folder)
        parameters = dict(network.named_parameters())
        self._check_fit({name: list(parameter.shape) for name, parameter in parameters.items()})
        with torch.no_grad():
            for name in _weight_names(variables):
                parameters[parameter_name(name)].copy_(_oriented(variables.tensor(name), name))
        return network

    def adafactor_slots(self) -> dict[str, Tensor]:
        """Adafactor's state, by "<parameter>/<slot>". A parameter whose averages are absent or empty is left out."""
        variables = Variables(self.folder)
        slots = {}
        step = int(variables.read(_GLOBAL_STEP)) if _GLOBAL_STEP in variables.shapes else self.step
        for name in _weight_names(variables):
            own = {slot: f"{name}_slot_{slot}" for slot in ("v", "vr", "vc", "m")}
            found = {slot: variables.tensor(each) for slot, each in own.items() if each in variables.shapes}
            if "vr" in found and "vc" in found:
                # Mesh's vr is a mean over the larger dimension, or of equals the first. Ours is one for each row.
                first, second = variables.shapes[name]
                if (first >= second) != is_transposed(name):
                    found["vr"], found["vc"] = found["vc"], found["vr"]
            elif "v" not in found:
                continue
            if found["v" if "v" in found else "vr"].any():
                found = {slot: _oriented(tensor, name).contiguous() for slot, tensor in found.items()}
                found["step"] = torch.tensor(step, dtype=torch.float64)
                slots.update({f"{parameter_name(name)}/{slot}": tensor for slot, tensor in found.items()})
        return slots

    def _shapes(self) -> dict[str, list[int]]:
        variables = Variables(self.folder)
        return {
            parameter_name(name): variables.shapes[name][:: -1 if is_transposed(name) else 1]
            for name in _weight_names(variables)
        }

    def _check_fit(self, wanted: dict[str, list[int]]) -> None:
        found = self._shapes()
        for name in sorted({*wanted, *found}):
            if wanted.get(name) != found.get(name):
                variable = " or ".join(variable_names(name))
                problem = f"has a {variable} whose size doesn't match the other tensors'"
                if name not in found or name not in wanted:
                    problem = f"lacks {variable}" if name in wanted else f"has {variable}, which is no part of a T5"
                raise UserError(
                    f"{index_file(self.folder)} {problem}. "
                    f"To load just the weights that a T5 has, pass it as {setting('init_checkpoint')}, "
                    f"together with a {setting('model_spec')}."
                )


class MeshAwareManager(CheckpointManager):
    """A `CheckpointManager` that lists Mesh's checkpoints too, for reading.

    Training writes and prunes through a plain one, which doesn't see Mesh's files.
    """

    def checkpoints(self) -> list[Checkpoint]:
        from_mesh = mesh_checkpoints(self.path)
        if prefix := starting_prefix(self.path):
            from_mesh.append(_at_prefix(prefix))
        by_step = {each.step: each for each in [*from_mesh, *super().checkpoints()]}
        return [by_step[step] for step in sorted(by_step)]


def run_folder(model_dir: PathLike) -> Path:
    """The folder of a `model_dir`. A Mesh prefix names a run that begins with that checkpoint, in a folder beside it.

    The prefix's own name won't do: a run in the parent folder keeps a checkpoint there, and may prune it.
    """
    path = local_path(model_dir).absolute()
    prefix = Path(_FILE_SUFFIX.sub("", str(path)))
    return prefix.with_name(_RUN_FROM + prefix.name) if index_file(prefix).is_file() else path


def starting_prefix(run: Path) -> Path | None:
    """The Mesh prefix that a run's folder was named after, if any: the inverse of `run_folder`."""
    prefix = run.parent / run.name[len(_RUN_FROM) :]
    return prefix if run.name.startswith(_RUN_FROM) and index_file(prefix).is_file() else None


def mesh_checkpoints(folder: Path) -> list[Checkpoint]:
    """The Mesh checkpoints in a folder, in no order."""
    prefixes = (index.with_suffix("") for index in folder.glob("model.ckpt-*.index"))
    return [MeshCheckpoint(prefix, int(match[1])) for prefix in prefixes if (match := _STEP.fullmatch(prefix.name))]


def mesh_checkpoint_at(path: Path) -> MeshCheckpoint | None:
    """The Mesh checkpoint of which `path` is the prefix or any one file, or None."""
    prefix = Path(_FILE_SUFFIX.sub("", str(path)))
    has_our_copy = (path / weights.CONFIG_FILE).is_file()  # That one holds a vocabulary too.
    return _at_prefix(prefix) if index_file(prefix).is_file() and not has_our_copy else None


def _at_prefix(prefix: Path) -> MeshCheckpoint:
    if match := _STEP.fullmatch(prefix.name):
        return MeshCheckpoint(prefix, int(match[1]))
    variables = Variables(prefix)
    return MeshCheckpoint(prefix, int(variables.read(_GLOBAL_STEP)) if _GLOBAL_STEP in variables.shapes else 0)


def check_shards_have_index(folder: Path, name: str = "model.ckpt-*") -> None:
    """Raises if there are data shards. Call it where no checkpoint was found, since their index is then missing."""
    for shard in folder.glob(f"{name}.data-*-of-*"):
        index = index_file(Path(_FILE_SUFFIX.sub("", str(shard))))
        raise NotFoundError(f"{index} is missing, and {shard.name} can't be read without it. Copy all of the files.")


def _weight_names(variables: Variables) -> Iterator[str]:
    return (name for name in sorted(variables.shapes) if name != _GLOBAL_STEP and not _SLOT.fullmatch(name))


def _oriented(tensor: Tensor, variable: str) -> Tensor:
    return tensor.T if tensor.dim() == 2 and is_transposed(variable) else tensor
