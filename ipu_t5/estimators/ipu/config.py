"""`IPUConfig`, with optimum-graphcore's fields and defaults."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Mapping, NamedTuple, Sequence

from ipu_t5.core.checks import PathLike, check_choice, check_float, check_int, check_type
from ipu_t5.core.errors import UserError
from ipu_t5.estimators.ipu import config_file

_MODES = ("", "inference_")
_PROPORTION = 0.2
_SWITCHES = (
    *("optimizer_state_offchip", "replicated_tensor_sharding", "enable_half_partials", "auto_loss_scaling"),
    *("recompute_checkpoint_every_layer", "explicit_ir_inference", "execute_encoder_on_cpu_for_generation"),
)


class Mode(NamedTuple):
    """The fields that training and inference each have their own of."""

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
    """How to spread a model over IPUs. docs/ipu.md describes each field.

    The planner chooses the layers' split, the IPUs in a replica, the replicas and the accumulation wherever they are
    left at their defaults. `layers_per_ipu` counts encoder layers and then decoder layers.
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
    matmul_proportion: float | Sequence[float] = _PROPORTION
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
        self._set("_left_open", [field.name for field in dataclasses.fields(self) if getattr(self, field.name) is None])
        self._fill_in_twins()
        for prefix in _MODES:
            self._check_mode(prefix)
        for name in _SWITCHES:
            check_type(name, getattr(self, name), bool)
        self._set(
            "gradient_accumulation_steps", check_int("gradient_accumulation_steps", self.gradient_accumulation_steps)
        )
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
        """Reads an `ipu_config.json`: the file itself, its folder or a hub repository."""
        return cls.from_dict(config_file.read(name_or_path), **overrides)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], pod_type: str | None = None, **overrides: Any) -> IPUConfig:
        """`pod_type`, such as "pod16", picks from the settings that older files give for each size of machine."""
        fields = [field.name for field in dataclasses.fields(cls)]
        return cls(**config_file.modernized({**values, **overrides}, fields, pod_type))

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def as_given(self) -> dict[str, Any]:
        """With None for the fields that were derived from others, so that they follow when those others change."""
        return {**self.to_dict(), **dict.fromkeys(vars(self)["_left_open"])}

    def save_pretrained(self, save_directory: PathLike) -> None:
        config_file.write(save_directory, self.to_dict())

    def batch_size_factor(self, for_inference: bool = False) -> int:
        """Micro-batches in one call to the device, by these settings alone. A plan may raise it."""
        mode = self.mode(for_inference)
        accumulation = 1 if for_inference else self.gradient_accumulation_steps
        return mode.replication_factor * mode.device_iterations * accumulation

    def mode(self, for_inference: bool) -> Mode:
        prefix = _MODES[for_inference]
        return Mode(prefix, *(getattr(self, prefix + name) for name in Mode._fields[1:]))

    @property
    def cache_dir(self) -> str | None:
        return None if self.executable_cache_dir in ("", "disabled") else os.fspath(self.executable_cache_dir)

    def _fill_in_twins(self) -> None:
        layers = self._set("layers_per_ipu", _counts("layers_per_ipu", self.layers_per_ipu, -1))
        twin = self._default("inference_layers_per_ipu", layers)
        twin = self._set("inference_layers_per_ipu", _counts("inference_layers_per_ipu", twin, -1))
        ipus = self._default("ipus_per_replica", len(layers))
        ipus = self._default("inference_ipus_per_replica", ipus if twin == [-1] and ipus != len(layers) else len(twin))
        misfits = isinstance(self.matmul_proportion, (list, tuple)) and len(self.matmul_proportion) != ipus
        self._default("inference_matmul_proportion", _PROPORTION if misfits else self.matmul_proportion)

    def _check_mode(self, prefix: str) -> None:
        for name in ("ipus_per_replica", "replication_factor", "device_iterations"):
            self._set(prefix + name, check_int(prefix + name, getattr(self, prefix + name)))
        if getattr(self, prefix + "layers_per_ipu") != [-1]:
            self._check_one_for_each_ipu(prefix, "layers_per_ipu")

        name = prefix + "matmul_proportion"
        if isinstance(proportion := getattr(self, name), (list, tuple)):
            self._set(name, [_proportion(name, each) for each in proportion])
            self._check_one_for_each_ipu(prefix, "matmul_proportion")
        else:
            self._set(name, _proportion(name, proportion))

        for layer in ("embedding", "projection"):
            self._check_serialization(prefix, layer)
        name = prefix + "parallelize_kwargs"
        if not isinstance(self._default(name, {}), Mapping):
            raise UserError(f"{name} must be a dictionary, not {getattr(self, name)!r}.")

    def _check_serialization(self, prefix: str, layer: str) -> None:
        factor, splits = f"{prefix}{layer}_serialization_factor", f"{prefix}serialized_{layer}_splits_per_ipu"
        if getattr(self, splits) is None:
            self._set(factor, check_int(factor, self._default(factor, 1)))
            return
        if getattr(self, factor) is not None:
            raise UserError(f"{factor} and {splits} exclude each other. Give only one.")
        counts = self._set(splits, _counts(splits, getattr(self, splits), 0))
        self._check_one_for_each_ipu(prefix, f"serialized_{layer}_splits_per_ipu")
        used = [ipu for ipu, count in enumerate(counts) if count]
        if not used or used[-1] - used[0] >= len(used):
            raise UserError(f"{splits} must have one split or more, on adjacent IPUs, not {counts}.")

    def _check_one_for_each_ipu(self, prefix: str, name: str) -> None:
        values, ipus = getattr(self, prefix + name), getattr(self, prefix + "ipus_per_replica")
        if len(values) != ipus:
            raise UserError(
                f"{prefix}{name}={values} has {len(values)} entries, but {prefix}ipus_per_replica is {ipus}. "
                "Give one entry for each IPU."
            )

    def _default(self, name: str, value: Any) -> Any:
        return self._set(name, value) if getattr(self, name) is None else getattr(self, name)

    def _set(self, name: str, value: Any) -> Any:
        object.__setattr__(self, name, value)
        return value


def _counts(name: str, values: Any, minimum: int) -> list[int]:
    if not isinstance(values, (list, tuple)) or not values:
        raise UserError(f"{name} must be a list with a number for each IPU, such as [3, 3, 3, 3], not {values!r}.")
    return [check_int(f"Each entry of {name}", value, minimum) for value in values]


def _proportion(name: str, value: Any) -> float:
    if check_float(name, value) > 1:
        raise UserError(f"{name} is a share of an IPU's memory, so it must be from 0 to 1, not {value!r}.")
    return float(value)
