"""Training as Mesh does it: an initial checkpoint brings its step with it, and gin supplies the architecture."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any, Iterator

from ipu_t5.checkpoints.gin_parser import Binding, Macro, statements
from ipu_t5.checkpoints.locate import locate_checkpoint, locate_vocabulary
from ipu_t5.checkpoints.manager import Checkpoint, Step
from ipu_t5.checkpoints.mesh.architecture import disagreements
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager
from ipu_t5.checkpoints.sources import architecture_of
from ipu_t5.compat.mesh.config import MeshConfig
from ipu_t5.compat.mesh.files import SAVED_FILE
from ipu_t5.compat.mesh.rules import NOT_FOR_THE_RECORD
from ipu_t5.compat.released import released_model
from ipu_t5.compat.tasks import open_tasks
from ipu_t5.config.operative_config import operative_config_path
from ipu_t5.core import hub
from ipu_t5.core.checks import check_int, check_writable_folder
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.processes import is_first_process
from ipu_t5.data.vocabularies import from_seqio
from ipu_t5.model import Model
from ipu_t5.models.architecture import Architecture
from ipu_t5.tokenizers.vocabulary import Vocabulary

_MESHS_DEFAULT_SIZES = {"d_model": 1024, "d_ff": 4096, "num_heads": 8, "num_layers": 6, "d_kv": 128}


def train(
    config: MeshConfig, folder: Path, task: Any, steps: int, initial: Any, split: str, vocabulary: Any = None
) -> None:
    """`steps` is the total. Call this inside `config.in_force`."""
    spec, first_step = None, 0
    if latest := MeshAwareManager(folder).latest():
        check_same_architecture(config, latest)
        if initial:
            log.info(f"{folder} has checkpoints of its own, and they win over {initial}.")
        initial = None
    elif initial:
        initial, first_step = with_its_step(initial)
        actual = architecture_of(locate_checkpoint(initial))
        if disagreements(config.architecture, dataclasses.asdict(actual)):
            spec = dataclasses.replace(actual, **config.architecture, scale_decoder_outputs=None)
    elif config.architecture:
        own = from_seqio(vocabulary) if vocabulary else open_tasks(task, split).own_vocabulary()
        spec = Architecture(**{**_MESHS_DEFAULT_SIZES, **config.architecture}, vocab_size=_embeddings(config, own))
    model = Model(folder, spec, vocabulary=vocabulary, **config.training_settings())
    with _saving(config, folder):
        model.train(task, steps, initial or None, split, first_step=first_step)


def with_its_step(source: Any, step: Step = -1) -> tuple[Any, int]:
    """A name for one checkpoint of a model, and that checkpoint's step."""
    if released := released_model(source, step):
        return released.repository, released.step
    checkpoint = locate_checkpoint(source, step)
    return checkpoint.folder if Path(source).expanduser().is_dir() else source, checkpoint.step


def check_same_architecture(config: MeshConfig, checkpoint: Checkpoint) -> None:
    if differences := disagreements(config.architecture, dataclasses.asdict(architecture_of(checkpoint))):
        raise UserError(
            f"The gin settings don't describe {checkpoint.folder}: {differences}. "
            "Use that model's own gin file, or another model_dir."
        )


def _embeddings(config: MeshConfig, vocabulary: Vocabulary | None) -> int:
    vocabulary = vocabulary or locate_vocabulary(hub.T5_SMALL)
    divisor = check_int("vocab_divisor", config.bindings.get("Unitransformer.vocab_divisor", 128, "decoder"))
    return math.ceil(vocabulary.size / divisor) * divisor


@contextlib.contextmanager
def _saving(config: MeshConfig, folder: Path) -> Iterator[None]:
    """The settings are there while the run is, even if it is killed, and are taken back if it never starts."""
    path, record = check_writable_folder(folder) / SAVED_FILE, _stamp(operative_config_path(folder))
    earlier = path.read_bytes() if path.is_file() else None
    if is_first_process():
        folder.mkdir(parents=True, exist_ok=True)
        given = (binding for binding in config.bindings if binding.source != "defaults")
        lines = (_as_gin(binding) for binding in given if binding.name not in NOT_FOR_THE_RECORD)
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    try:
        yield
    finally:
        if is_first_process() and _stamp(operative_config_path(folder)) == record:
            path.unlink() if earlier is None else path.write_bytes(earlier)


def _stamp(path: Path) -> Any:
    return path.exists() and (path.stat().st_ino, path.stat().st_mtime_ns)


def _as_gin(binding: Binding) -> str:
    """A Python object becomes a macro with no value, so that nothing else is used in its place unnoticed."""
    try:
        statements(str(binding), binding.source)
    except UserError:
        return str(binding._replace(value=Macro(f"python_{binding.argument or binding.name}")))
    return str(binding)
