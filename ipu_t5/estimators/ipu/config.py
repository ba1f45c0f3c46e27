"""`IPUConfig`, and its file, `ipu_config.json`, as each release of optimum-graphcore wrote it."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

from ipu_t5.core import hub
from ipu_t5.core.atomic_files import output_file
from ipu_t5.core.checks import (
    PathLike,
    check_choice,
    check_float,
    check_int,
    check_type,
    check_writable_folder,
    local_path,
)
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean
from ipu_t5.core.logging import log

_PREFIXES = ("", "inference_")  # Of the fields for training, and of those for inference.
_DEFAULT_MATMUL_PROPORTION = 0.2
_MAX_COUNT = 2**16  # Of IPUs, layers, replicas, iterations, micro-batches or pieces.
_BOOL_FIELDS = (
    "optimizer_state_offchip",
    "replicated_tensor_sharding",
    "enable_half_partials",
    "auto_loss_scaling",
    "recompute_checkpoint_every_layer",
    "explicit_ir_inference",
    "execute_encoder_on_cpu_for_generation",
)

FILE_NAME = "ipu_config.json"
_RETIRED = (
    "sharded_execution_for_inference",
    "enable_half_first_order_momentum",
    "use_popdist",
    "decompose_grad_sum",
    "profile_dir",
)
# An IPUConfig was a Transformers config, so its file may hold any field of one. Transformers 5 has dropped these.
_TRANSFORMERS_4_FIELDS = """
    add_cross_attention bad_words_ids begin_suppress_tokens bos_token_id cross_attention_hidden_size
    decoder_start_token_id diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size eos_token_id
    exponential_decay_length_penalty finetuning_task forced_bos_token_id forced_eos_token_id is_decoder length_penalty
    max_length min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_scores
    pad_token_id prefix pruned_heads remove_invalid_values repetition_penalty return_dict_in_generate sep_token_id
    suppress_tokens task_specific_params temperature tf_legacy_loss tie_encoder_decoder tie_word_embeddings
    tokenizer_class top_k top_p torch_dtype torchscript typical_p use_bfloat16
"""


class ModeSettings(NamedTuple):
    """An `IPUConfig`'s settings for training, or those for inference."""

    prefix: str  # Of their names in the config.
    layers_per_ipu: Sequence[int]
    ipus_per_replica: int
    replication_factor: int
    device_iterations: int
    matmul_proportion: float | Sequence[float]
    embedding_serialization_factor: int | None
    projection_serialization_factor: int | None
    serialized_embedding_splits_per_ipu: Sequence[int] | None
    serialized_projection_splits_per_ipu: Sequence[int] | None


@dataclasses.dataclass(frozen=True)
class IPUConfig:
    """How to spread a model over IPUs, with optimum-graphcore's fields and defaults.

    The planner chooses the layers' split, the IPUs in a replica, the replicas and the accumulation wherever they are
    left at their defaults.

    Args:
        replication_factor: The replicas of the model in training, a power of two.
        inference_replication_factor: The same for inference.
        gradient_accumulation_steps: The micro-batches of each replica in a step. If you set it, `batch_size` must be a
            multiple of it times the replicas.
        layers_per_ipu: How many layers each IPU gets, counting encoder layers and then decoder layers. Entries of -1
            share the rest equally. A lone `[-1]` is balanced by the planner.
        inference_layers_per_ipu: The same for inference. None means `layers_per_ipu`.
        ipus_per_replica: The IPUs in a replica. None means the length of `layers_per_ipu`.
        inference_ipus_per_replica: The same for inference. None follows from the three fields above.
        optimizer_state_offchip: Keeps the optimizer's state off chip.
        replicated_tensor_sharding: Divides the optimizer's state among the replicas.
        matmul_proportion: The share of memory for a product's scratch space, or a list with one for each IPU.
        inference_matmul_proportion: The same for inference. None means `matmul_proportion`, if that fits its IPUs.
        enable_half_partials: In float16, products are summed in float16 too.
        embedding_serialization_factor: Computes the head in so many pieces, unless the projection's factor is set. It
            must divide the vocabulary's size.
        inference_embedding_serialization_factor: The same for inference.
        serialized_embedding_splits_per_ipu: That factor as a count for each IPU. Only IPU 0 may have any.
        inference_serialized_embedding_splits_per_ipu: The same for inference.
        projection_serialization_factor: Computes the head in so many pieces. It must divide the vocabulary's size.
        inference_projection_serialization_factor: The same for inference.
        serialized_projection_splits_per_ipu: That factor as a count for each IPU. Only one IPU may have any, and an
            untied head goes there.
        inference_serialized_projection_splits_per_ipu: The same for inference.
        recompute_checkpoint_every_layer: Recomputes a layer at a time, instead of a stage at a time.
        device_iterations: The steps in one call to the device.
        inference_device_iterations: The batches in one call for scoring or encoding. The decoder always takes 1.
        output_mode: Kept, and unused: every step's loss is read.
        seed: For dropout and rounding. None means the model's.
        auto_loss_scaling: In float16, has poptorch adjust the loss scale.
        executable_cache_dir: Keeps executables between runs. "" and "disabled" keep none, unless `POPTORCH_CACHE_DIR`
            is set.
        explicit_ir_inference: Passed to PopART, as `enableExplicitIR`.
        parallelize_kwargs: Kept, and unused.
        inference_parallelize_kwargs: Kept, and unused: decoding always has a cache.
        execute_encoder_on_cpu_for_generation: Must be False, since the encoder always runs on the IPU.
    """

    replication_factor: int = 1
    inference_replication_factor: int = 1
    gradient_accumulation_steps: int = 1
    layers_per_ipu: Sequence[int] = (-1,)
    inference_layers_per_ipu: Sequence[int] | None = None
    ipus_per_replica: int | None = None
    inference_ipus_per_replica: int | None = None
    optimizer_state_offchip: bool = False
    replicated_tensor_sharding: bool = False
    matmul_proportion: float | Sequence[float] = _DEFAULT_MATMUL_PROPORTION
    inference_matmul_proportion: float | Sequence[float] | None = None
    enable_half_partials: bool = True
    embedding_serialization_factor: int | None = None
    inference_embedding_serialization_factor: int | None = None
    serialized_embedding_splits_per_ipu: Sequence[int] | None = None
    inference_serialized_embedding_splits_per_ipu: Sequence[int] | None = None
    projection_serialization_factor: int | None = None
    inference_projection_serialization_factor: int | None = None
    serialized_projection_splits_per_ipu: Sequence[int] | None = None
    inference_serialized_projection_splits_per_ipu: Sequence[int] | None = None
    recompute_checkpoint_every_layer: bool = False
    device_iterations: int = 1
    inference_device_iterations: int = 1
    output_mode: str = "final"
    seed: int | None = None
    auto_loss_scaling: bool = False
    executable_cache_dir: PathLike = ""
    explicit_ir_inference: bool = False
    parallelize_kwargs: Mapping[str, Any] | None = None
    inference_parallelize_kwargs: Mapping[str, Any] | None = None
    execute_encoder_on_cpu_for_generation: bool = False

    def __post_init__(self) -> None:
        fields = dataclasses.fields(self)
        self._set("_derived_fields", [field.name for field in fields if getattr(self, field.name) is None])
        self._fill_in_defaults()
        for prefix in _PREFIXES:
            self._check_mode(prefix)
        for name in _BOOL_FIELDS:
            check_type(name, getattr(self, name), bool)
        self._check_count("gradient_accumulation_steps")
        check_choice("output_mode", self.output_mode, ("all", "sum", "final", "default"))
        if self.seed is not None:
            self._set("seed", check_int("seed", self.seed, minimum=0))
        if not isinstance(self.executable_cache_dir, (str, os.PathLike)):
            raise UserError(f"executable_cache_dir must be a path, or '' for none, not {self.executable_cache_dir!r}.")
        self._set("executable_cache_dir", os.fspath(self.executable_cache_dir))
        if self.execute_encoder_on_cpu_for_generation:
            raise UserError("The encoder always runs on the IPU. Leave out execute_encoder_on_cpu_for_generation.")

    @classmethod
    def from_pretrained(cls, name_or_path: PathLike, **overrides: Any) -> IPUConfig:
        """Reads an `ipu_config.json`.

        Args:
            name_or_path: The file itself, its folder or a hub repository.
            **overrides: Fields that replace the file's, or `pod_type`, as for `from_dict`.
        """
        return cls.from_dict(read_file(name_or_path), **overrides)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], pod_type: str | None = None, **overrides: Any) -> IPUConfig:
        """Makes a config from the contents of an `ipu_config.json`, of any release of optimum-graphcore.

        Args:
            values: The fields, by name.
            pod_type: Such as "pod16". It picks from the settings that older files give for each size of machine.
            **overrides: Fields that replace those in `values`.
        """
        fields = [field.name for field in dataclasses.fields(cls)]
        return cls(**migrate_config_fields({**values, **overrides}, fields, pod_type))

    def to_dict(self) -> dict[str, Any]:
        """Every field, by name."""
        return dataclasses.asdict(self)

    def as_given(self) -> dict[str, Any]:
        """As `to_dict`, but with None for each field that was derived from others, so that it follows their changes."""
        return {**self.to_dict(), **dict.fromkeys(vars(self)["_derived_fields"])}

    def save_pretrained(self, save_directory: PathLike) -> None:
        """Writes `ipu_config.json`.

        Args:
            save_directory: The folder to write it in, which is made if need be.
        """
        write_file(save_directory, self.to_dict())

    def batch_size_factor(self, for_inference: bool = False) -> int:
        """The micro-batches in one call to the device, by these settings alone. A plan may raise it.

        Args:
            for_inference: Counts by the settings for inference.
        """
        mode = self.mode(for_inference)
        accumulation = 1 if for_inference else self.gradient_accumulation_steps
        return mode.replication_factor * mode.device_iterations * accumulation

    def mode(self, for_inference: bool) -> ModeSettings:
        """The settings for training, or with `for_inference`, those for inference."""
        prefix = "inference_" if for_inference else ""
        return ModeSettings(prefix, *(getattr(self, prefix + name) for name in ModeSettings._fields[1:]))

    @property
    def cache_dir(self) -> str | None:
        """`executable_cache_dir`, or None if that turns the cache off."""
        return None if self.executable_cache_dir in ("", "disabled") else os.fspath(self.executable_cache_dir)

    def _fill_in_defaults(self) -> None:
        """Derives the IPU counts from the splits, and inference's settings from training's."""
        layers = self._set("layers_per_ipu", _check_counts("layers_per_ipu", self.layers_per_ipu, -1))
        name = "inference_layers_per_ipu"
        inference_layers = self._set(name, _check_counts(name, self._set_default(name, layers), -1))

        ipus = self._set_default("ipus_per_replica", len(layers))
        follows_training = inference_layers == [-1] and ipus != len(layers)
        ipus = self._set_default("inference_ipus_per_replica", ipus if follows_training else len(inference_layers))

        proportion = self.matmul_proportion
        if isinstance(proportion, (list, tuple)) and len(proportion) != ipus:
            proportion = _DEFAULT_MATMUL_PROPORTION
        self._set_default("inference_matmul_proportion", proportion)

    def _check_mode(self, prefix: str) -> None:
        for name in ("ipus_per_replica", "replication_factor", "device_iterations"):
            self._check_count(prefix + name)
        if getattr(self, prefix + "layers_per_ipu") != [-1]:
            self._check_one_for_each_ipu(prefix, "layers_per_ipu")

        name = prefix + "matmul_proportion"
        if isinstance(proportion := getattr(self, name), (list, tuple)):
            self._set(name, [_check_proportion(name, each) for each in proportion])
            self._check_one_for_each_ipu(prefix, "matmul_proportion")
        else:
            self._set(name, _check_proportion(name, proportion))

        for layer in ("embedding", "projection"):
            self._check_serialization(prefix, layer)
        name = prefix + "parallelize_kwargs"
        if not isinstance(self._set_default(name, {}), Mapping):
            raise UserError(f"{name} must be a dictionary, not {getattr(self, name)!r}.")

    def _check_serialization(self, prefix: str, layer: str) -> None:
        factor, splits = f"{prefix}{layer}_serialization_factor", f"{prefix}serialized_{layer}_splits_per_ipu"
        if getattr(self, splits) is None:
            self._set_default(factor, 1)
            self._check_count(factor)
            return
        if getattr(self, factor) is not None:
            raise UserError(f"{factor} and {splits} exclude each other. Give only one.")
        counts = self._set(splits, _check_counts(splits, getattr(self, splits), 0))
        self._check_one_for_each_ipu(prefix, f"serialized_{layer}_splits_per_ipu")
        used = [ipu for ipu, count in enumerate(counts) if count]
        if not used or used[-1] - used[0] >= len(used):
            raise UserError(f"{splits} must have one split or more, on adjacent IPUs, not {counts}.")

    def _check_count(self, name: str) -> None:
        self._set(name, check_int(name, getattr(self, name), maximum=_MAX_COUNT))

    def _check_one_for_each_ipu(self, prefix: str, name: str) -> None:
        values, ipus = getattr(self, prefix + name), getattr(self, prefix + "ipus_per_replica")
        if len(values) != ipus:
            raise UserError(
                f"{prefix}{name}={values} has {len(values)} entries, but {prefix}ipus_per_replica is {ipus}. "
                "Give one entry for each IPU."
            )

    def _set_default(self, name: str, value: Any) -> Any:
        return self._set(name, value) if getattr(self, name) is None else getattr(self, name)

    def _set(self, name: str, value: Any) -> Any:
        object.__setattr__(self, name, value)
        return value


def _check_counts(name: str, values: Any, minimum: int) -> list[int]:
    if not isinstance(values, (list, tuple)) or not values:
        raise UserError(f"{name} must be a list with a number for each IPU, such as [3, 3, 3, 3], not {values!r}.")
    return [check_int(f"Each entry of {name}", value, minimum, _MAX_COUNT) for value in values]


def _check_proportion(name: str, value: Any) -> float:
    if check_float(name, value) > 1:
        raise UserError(f"{name} is a share of an IPU's memory, so it must be from 0 to 1, not {value!r}.")
    return float(value)


def read_file(name_or_path: PathLike) -> dict[str, Any]:
    """The contents of an `ipu_config.json`, given the file itself, its folder or a hub repository."""
    path = _locate(name_or_path)
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} isn't valid JSON ({error}). Correct it, or use another file.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object of IPUConfig's fields. Correct it, or use another file.")
    return values


def write_file(folder: PathLike, values: Mapping[str, Any]) -> None:
    """Writes `values` as the folder's `ipu_config.json`."""
    with output_file(check_writable_folder(folder) / FILE_NAME) as path:
        path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def migrate_config_fields(values: Mapping[str, Any], fields: Sequence[str], pod_type: str | None) -> dict[str, Any]:
    """Those of a file's `values` that are among `fields`, in today's forms. An unknown one is refused."""
    result = {}
    for key, value in values.items():
        if key in _RETIRED:
            log.warning(f"Ignoring {key}, which optimum-graphcore has retired.")
        elif key not in fields:
            _check_is_bookkeeping(key, fields)
        elif isinstance(value, Mapping) and not key.endswith("parallelize_kwargs"):
            result[key] = _for_pod(key, value, pod_type)
        else:
            result[key] = None if key.endswith("serialization_factor") and value == 0 else value
    return result


def _locate(name_or_path: PathLike) -> Path:
    path = local_path(name_or_path)
    file = path / FILE_NAME if path.is_dir() else path
    if file.is_file():
        return file
    if path.exists() or not hub.is_hub_name(name_or_path):
        raise NotFoundError(f"There is no {file}. Give an {FILE_NAME}, its folder, or a hub name such as owner/name.")
    name = str(name_or_path)
    try:
        return hub.download(name, FILE_NAME)
    except NotFoundError as error:
        raise NotFoundError(f"{name} isn't a local path, and {error}. Check the name, or download the file.") from None


def _for_pod(key: str, by_pod: Mapping[str, Any], pod_type: str | None) -> Any:
    for choice in (pod_type, "default") if pod_type else ("default", "pod4"):
        if choice in by_pod:
            return by_pod[choice]
    raise UserError(f"This config gives {key} for {', '.join(by_pod)} only. Pass one of those as pod_type.")


def _check_is_bookkeeping(key: str, fields: Sequence[str]) -> None:
    """Refuses a key that isn't a field, unless Transformers or optimum wrote it for themselves."""
    if key.startswith("_") or key in ("optimum_version", "transformers_version", *_TRANSFORMERS_4_FIELDS.split()):
        return
    import transformers  # Slow to load, and rarely needed.

    if key not in transformers.PretrainedConfig().to_dict():
        raise UserError(f"IPUConfig has no field {key!r}.{did_you_mean(key, fields) or ' Remove it.'}")
