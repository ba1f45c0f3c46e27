"""The state that a call to `train` begins with: its weights, its vocabulary, and which parameters it trains."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any, Mapping, NamedTuple

from ipu_t5.checkpoints.attachments import Attachments, read_attachments
from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.checkpoints.initial_weights import new_origin, origin_name
from ipu_t5.checkpoints.locate import find_checkpoint, hub_name
from ipu_t5.checkpoints.lora_adapters import identify_base, read_lora_settings
from ipu_t5.checkpoints.manager import Checkpoint
from ipu_t5.checkpoints.mesh.checkpoint import MeshCheckpoint
from ipu_t5.checkpoints.tokenizer_files import check_fits, has_vocabulary
from ipu_t5.checkpoints.weight_sources import architecture_of, load_matching_weights
from ipu_t5.checkpoints.weights import is_adapter
from ipu_t5.core.checks import PathLike
from ipu_t5.core.errors import UserError
from ipu_t5.core.hub import T5_SMALL
from ipu_t5.core.logging import log
from ipu_t5.core.seeds import derive_seed
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.estimators.interface import Estimator, TrainerState
from ipu_t5.inference.loading import ModelLoader, TaskVocabulary
from ipu_t5.models.architecture import Architecture
from ipu_t5.models.lora_adapters import has_matching_adapters, tunable_parameters, with_lora
from ipu_t5.models.resizing import with_padded_tables, with_trainable_rows
from ipu_t5.models.t5 import T5
from ipu_t5.nn.lora import LoRA
from ipu_t5.optim.optimizers import LAMB, Adafactor, AdamW, Optimizer
from ipu_t5.tokenizers.vocabulary import Vocabulary
from ipu_t5.training.objective import VariableFilter, as_predicate

ADDED_IDS = "added_ids"  # In a run's origin: the start and the end of the ids that this run has added.


class InitialState(NamedTuple):
    """The model and the step that a call to `train` begins with.

    Attributes:
        origin: What the run began from, as JSON values. Every checkpoint saves it.
        resumed: The checkpoint that the run goes on from, or None for a new run.
        mesh_optimizer_state: Adafactor's, for a run that goes on from a Mesh checkpoint.
    """

    network: T5
    vocabulary: Vocabulary
    step: int
    origin: dict[str, Any]
    resumed: Checkpoint | None
    mesh_optimizer_state: TrainerState | None = None
    attachments: Attachments = MappingProxyType({})
    inference: InferenceConfig = InferenceConfig()

    def saved_state(self) -> dict[str, Any]:
        """The JSON state of the checkpoint that is resumed. It is empty for a new run."""
        return self.resumed.state() if self.resumed else {}


def load_initial_state(
    loader: ModelLoader,
    init_checkpoint: PathLike | None,
    first_step: int,
    task_vocabulary: TaskVocabulary,
    dropout_rate: float | None,
) -> InitialState:
    """Resumes from the latest checkpoint, or else begins at `first_step` from `init_checkpoint` or the `model_spec`."""
    if latest := loader.latest():
        vocabulary = loader.vocabulary(latest, task_vocabulary)
        log.info(f"Resuming {loader.run.path} from step {latest.step}.")
        network = loader.network_to_train(latest, dropout_rate)
        if isinstance(latest, MeshCheckpoint):  # It has no place in the data, so this is a new run of ours.
            origin = _origin(loader, None, latest.folder, latest.step)
            return InitialState(network, vocabulary, latest.step, origin, None, _mesh_optimizer_state(latest))
        origin = latest.state().get("origin", {})
        return InitialState(network, vocabulary, latest.step, origin, latest, None, read_attachments(latest.folder))

    spec = loader.model_spec
    if spec is None and init_checkpoint is None:
        spec = T5_SMALL
    given = None if init_checkpoint is None else find_checkpoint(init_checkpoint)
    base = given if given and spec is None else loader.spec_weights(spec or T5_SMALL)
    log.info(f"Starting a new run in {loader.run.path} from {_describe_start(spec, init_checkpoint)}.")
    vocabulary = loader.vocabulary(given if given and has_vocabulary(given.folder) else base, task_vocabulary)
    inference = InferenceConfig(decoding=InferenceConfig.of(given or base).decoding)
    if given and is_adapter(given.folder):
        wanted = architecture_of(base).with_dropout(dropout_rate)
        if wanted == architecture_of(given).with_dropout(wanted.dropout_rate):  # So the adapter can train on.
            base = given
            dropout_rate = wanted.dropout_rate
    network = loader.network_to_train(base, dropout_rate)
    if given and base is not given:
        load_matching_weights(network, given)
    check_fits(vocabulary, network.architecture)
    mesh_optimizer_state = _mesh_optimizer_state(given) if isinstance(given, MeshCheckpoint) and first_step else None
    origin = _origin(loader, spec, init_checkpoint, first_step)
    return InitialState(network, vocabulary, first_step, origin, None, mesh_optimizer_state, inference=inference)


def _describe_start(spec: PathLike | Architecture | None, init_checkpoint: PathLike | None) -> str:
    """Where a new run's weights come from. Of another run, it names the checkpoint."""
    source = spec if init_checkpoint is None else init_checkpoint
    if source is None or isinstance(source, Architecture):
        return "random weights"
    return hub_name(source) or str(find_checkpoint(source).folder)


def _origin(
    loader: ModelLoader, spec: PathLike | Architecture | None, init_checkpoint: PathLike | None, step: int
) -> dict[str, Any]:
    origin = new_origin(spec, init_checkpoint, step)
    name = loader.vocabulary_name()
    return {**origin, "vocabulary": name} if isinstance(name, str) else origin


def default_optimizer(estimator: Estimator, lora: LoRA | None) -> Optimizer:
    """The estimator's own, or for LoRA AdamW: Adafactor would hardly move an adapter, and has no memory to save."""
    return estimator.default_optimizer() if lora is None else AdamW()


def with_trainable_parameters(
    initial: InitialState, lora: LoRA | None, optimizer: Optimizer, variable_filter: VariableFilter, seed: int
) -> InitialState:
    """Adds LoRA's adapters, or sets apart the new rows of frozen tables.

    It comes after any other change to the network, since the base's fingerprint must be that of what is trained.
    """
    if initial.resumed:
        _check_same_lora(initial, lora)
    elif initial.network.lora and not (lora and has_matching_adapters(initial.network, lora)):
        log.info(f"Merging the starting model's adapter, to train {'a new one' if lora else 'all the weights'}.")
    network = with_lora(initial.network, lora, derive_seed(seed, "lora"))
    optimizer.check_names(dict(network.named_parameters(remove_duplicate=False)))
    if lora is None:
        ids = added_ids(initial.origin)
        is_trained = as_predicate(variable_filter)
        if ids and len(network.shared.weight) > len(initial.network.shared.weight):
            network = with_padded_tables(network)
        # Whatever the filter freezes, a piece that the run has added would be of no use with its random rows.
        frozen = [name for name in network.tables if ids and not is_trained(f"{name}.weight")]
        return initial._replace(network=with_trainable_rows(network, ids, frozen))

    if network.base is None:
        network.base = identify_base(network, origin_name(initial.origin))
    trained = sum(parameter.numel() for parameter in tunable_parameters(network).values())
    total = sum(parameter.numel() for parameter in network.parameters())
    log.info(f"LoRA's adapters are {trained:,} of the {total:,} parameters.")
    if isinstance(optimizer, LAMB) or (isinstance(optimizer, Adafactor) and optimizer.multiply_by_parameter_scale):
        log.warning(
            f"{type(optimizer).__name__} sizes its steps by the weights, and half of LoRA's start at zero, so it will "
            "learn very slowly. Use AdamW, or Adafactor(multiply_by_parameter_scale=False)."
        )
    return initial._replace(network=network, mesh_optimizer_state=None)


def _check_same_lora(initial: InitialState, lora: LoRA | None) -> None:
    assert initial.resumed
    folder = initial.resumed.folder
    run = folder.parent
    saved_lora = read_lora_settings(folder)[0] if is_adapter(folder) else None
    if saved_lora == lora or (lora and has_matching_adapters(initial.network, lora)):
        return
    was, now = (advice(python=f"lora={each}", command_line=_lora_flags(each)) for each in (saved_lora, lora))
    raise UserError(
        f"{run} has been trained with {was}, and can't go on with {now}. "
        f"Give that same setting, or finetune from {run} into a new {setting('model_dir')}."
    )


def _lora_flags(lora: LoRA | None) -> str:
    if lora is None:
        return "no LoRA"
    targets = lora.targets if isinstance(lora.targets, str) else ",".join(lora.targets)
    return f"--lora_rank {lora.rank} --lora_targets {targets} (alpha {lora.alpha:g}, dropout {lora.dropout:g})"


def _mesh_optimizer_state(checkpoint: MeshCheckpoint) -> TrainerState | None:
    slots = checkpoint.adafactor_slots()
    return TrainerState({"optimizer": "Adafactor"}, slots) if slots else None


def added_ids(origin: Mapping[str, Any]) -> range:
    """The ids of the pieces that the run itself has added."""
    return range(*origin.get(ADDED_IDS, [0]))
