"""Training as Mesh does it: an initial checkpoint brings its step with it, and gin supplies the architecture."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Iterator

from ipu_t5.checkpoints.gin_parser import Binding, Macro, parse_statements
from ipu_t5.checkpoints.locate import locate_checkpoint, locate_vocabulary
from ipu_t5.checkpoints.manager import Checkpoint, Step
from ipu_t5.checkpoints.mesh.architecture import disagreements
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager
from ipu_t5.checkpoints.prune_lock import pause_pruning
from ipu_t5.checkpoints.weight_sources import architecture_of
from ipu_t5.compat.mesh.binding_rules import NOT_SAVED
from ipu_t5.compat.mesh.config import MeshConfig
from ipu_t5.compat.mesh.gin_reader import SAVED_FILE
from ipu_t5.compat.released_models import released_model
from ipu_t5.config.operative_config import operative_config_path
from ipu_t5.core import hub
from ipu_t5.core.atomic_files import output_file
from ipu_t5.core.checks import PathLike, check_int, check_writable_folder
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.processes import is_first_process
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.group_by_attribute import Grouping
from ipu_t5.data.vocabularies import from_seqio
from ipu_t5.model import Model
from ipu_t5.models.architecture import Architecture
from ipu_t5.tokenizers.vocabulary import Vocabulary
from ipu_t5.training.open_tasks import TaskOrName, open_tasks

_MESHS_DEFAULT_SIZES = {"d_model": 1024, "d_ff": 4096, "num_heads": 8, "num_layers": 6, "d_kv": 128}


def train(
    config: MeshConfig,
    folder: Path,
    task: TaskOrName,
    steps: int,
    initial: PathLike | None,
    split: str,
    vocabulary: seqio.Vocabulary | None = None,
    grouping: Grouping = False,
) -> None:
    """Trains up to `steps` in total, from the checkpoint `initial` if the run is new. Call it in `config.applied`."""
    with pause_pruning(folder, initial):  # `Model.train` ends the pause once it has read its weights.
        spec = None
        first_step = 0
        if latest := MeshAwareManager(folder).latest():
            check_same_architecture(config, latest)
            if initial:
                log.info(f"{folder} has checkpoints of its own, and they win over {initial}.")
            initial = None
        elif initial:
            initial, first_step = resolve_checkpoint(initial)
            actual = architecture_of(locate_checkpoint(initial))
            if disagreements(config.architecture, dataclasses.asdict(actual)):
                spec = dataclasses.replace(actual, **config.architecture, scale_decoder_outputs=None)
        elif config.architecture:
            own = from_seqio(vocabulary) if vocabulary else open_tasks(task, split, quiet=True).own_vocabulary()
            spec = Architecture(
                **{**_MESHS_DEFAULT_SIZES, **config.architecture}, vocab_size=_embedding_rows(config, own)
            )
        model = Model(folder, spec, vocabulary=vocabulary, group_by_attribute=grouping, **config.training_settings())
        with _saving_bindings(config, folder):
            model.train(task, steps, initial or None, split, first_step=first_step)


def resolve_checkpoint(source: PathLike, step: Step = -1) -> tuple[PathLike, int]:
    """A name for one checkpoint of a model, and that checkpoint's step."""
    if released := released_model(source, step):
        return released.repository, released.step
    checkpoint = locate_checkpoint(source, step)
    return checkpoint.folder if Path(source).expanduser().is_dir() else source, checkpoint.step


def check_same_architecture(config: MeshConfig, checkpoint: Checkpoint) -> None:
    """Refuses gin settings that describe another network than the checkpoint's."""
    if differences := disagreements(config.architecture, dataclasses.asdict(architecture_of(checkpoint))):
        raise UserError(
            f"The gin settings don't describe {checkpoint.folder}: {differences}. "
            "Use that model's own gin file, or another model_dir."
        )


def _embedding_rows(config: MeshConfig, vocabulary: Vocabulary | None) -> int:
    vocabulary = vocabulary or locate_vocabulary(hub.T5_SMALL)
    divisor = check_int("vocab_divisor", config.bindings.get("Unitransformer.vocab_divisor", 128, "decoder"))
    return math.ceil(vocabulary.size / divisor) * divisor


@contextlib.contextmanager
def _saving_bindings(config: MeshConfig, folder: Path) -> Iterator[None]:
    """Saves the bindings in the run's folder. They stay if it is killed, and are taken back if it never starts."""
    path = check_writable_folder(folder) / SAVED_FILE
    version = _file_version(operative_config_path(folder))
    earlier = path.read_bytes() if path.is_file() else None
    if is_first_process():
        given = (binding for binding in config.bindings if binding.source != "defaults")
        lines = (_as_gin(binding) for binding in given if binding.name not in NOT_SAVED)
        with output_file(path) as temporary:
            temporary.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    try:
        yield
    finally:
        if is_first_process() and _file_version(operative_config_path(folder)) == version:
            if earlier is None:
                path.unlink()
            else:
                with output_file(path) as temporary:
                    temporary.write_bytes(earlier)


def _file_version(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None


def _as_gin(binding: Binding) -> str:
    """A binding as gin text. A Python object becomes a macro with no value, so that nothing replaces it unnoticed."""
    try:
        parse_statements(str(binding), binding.source)
    except UserError:
        return str(binding._replace(value=Macro(f"python_{binding.argument or binding.name}")))
    return str(binding)
