"""`IPUConfig` as scripts use it: fetched with the hub's options, changed in place, and overridden by arguments."""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from ipu_t5.core import hub
from ipu_t5.core.checks import PathLike, check_type
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean
from ipu_t5.core.logging import log
from ipu_t5.estimators.ipu import config
from ipu_t5.estimators.ipu import config as estimator_config
from ipu_t5.estimators.planning.plan import reserved_ipus
from ipu_t5.trainer.arguments import IPUTrainingArguments

_HUB_OPTIONS = ("cache_dir", "revision", "token", "force_download", "local_files_only")
_FIELDS = {field.name: field for field in dataclasses.fields(estimator_config.IPUConfig)}
_BOOLEANS = {**dict.fromkeys(("true", "1", "y", "yes"), True), **dict.fromkeys(("false", "0", "n", "no"), False)}


class IPUConfig(estimator_config.IPUConfig):
    """`ipu_t5.IPUConfig`, whose fields may also be assigned to. Each change is checked."""

    __hash__ = None  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        self.update({name: value})

    @classmethod
    def from_pretrained(cls, name_or_path: PathLike, **overrides: Any) -> IPUConfig:
        """Reads an `ipu_config.json`, given as `name_or_path`: the file itself, its folder or a hub repository.

        `overrides` are fields that replace the file's. The hub's `cache_dir`, `revision`, `token` or `use_auth_token`,
        `force_download` and `local_files_only` go to the download instead.
        """
        overrides.setdefault("token", overrides.pop("use_auth_token", None))
        options = {name: value for name in _HUB_OPTIONS if (value := overrides.pop(name, None)) is not None}
        if options and hub.is_hub_name(name_or_path):
            name_or_path = _download(str(name_or_path), options)
        return cls(**super().from_pretrained(name_or_path, **overrides).as_given())

    def update(self, changes: dict[str, Any]) -> None:
        """Makes several `changes` in place, which are new values by field, and checks them together."""
        for name in changes.keys() - _FIELDS.keys():
            raise UserError(f"IPUConfig has no field {name!r}.{did_you_mean(name, _FIELDS) or ' Remove it.'}")
        values = {**self.as_given(), **changes}
        for prefix in ("", "inference_"):
            # A file states the count that its own split implies, which a new split replaces.
            if changes.get(f"{prefix}layers_per_ipu", [-1]) != [-1] and f"{prefix}ipus_per_replica" not in changes:
                values[f"{prefix}ipus_per_replica"] = None
        vars(self).update(vars(estimator_config.IPUConfig(**values)))

    def update_from_string(self, update_str: str) -> None:
        """Changes fields in place, by an `update_str` such as "device_iterations=4,layers_per_ipu=[3 3 3 3]"."""
        self.update(parse_overrides(update_str))


def parse_overrides(text: str) -> dict[str, Any]:
    """Parses text such as "device_iterations=4,layers_per_ipu=[3 3 3 3]" into values by field."""
    changes = {}
    for item in filter(str.strip, re.split(r",(?![^\[]*\])", text)):  # A comma within a list doesn't end an item.
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise UserError(f"Can't read {item!r} as an IPUConfig override. Write name=value, with commas between.")
        changes[name] = _parse_value(value, _FIELDS[name].default if name in _FIELDS else "")
    return changes


def _parse_value(text: str, default: Any) -> Any:
    """Parses one value, going by the field's default. What can't be read stays text, for the config to refuse."""
    if isinstance(default, str):
        return text
    if isinstance(default, bool):
        return _BOOLEANS.get(text.lower(), text)
    try:
        return None if text == "None" else json.loads(re.sub(r"(?<=\d)\s+(?=[-\d])", ",", text))
    except ValueError:
        return text


def _download(repository: str, options: dict[str, Any]) -> Path:
    try:
        return hub.download(repository, config.FILE_NAME, **options)
    except NotFoundError as error:
        raise NotFoundError(
            f"{repository} isn't a local path, and {error}. "
            "Check the name, or use IPUConfig() to leave the layout to the planner."
        ) from None


def resolve_config(given: estimator_config.IPUConfig | None, args: IPUTrainingArguments) -> IPUConfig:
    """The config that a trainer uses: a copy of the one given or named, with the arguments' overrides."""
    if given is None:
        given = IPUConfig.from_pretrained(args.ipu_config_name) if args.ipu_config_name else IPUConfig()
    config = IPUConfig(**check_type("ipu_config", given, estimator_config.IPUConfig).as_given())
    changes = {**parse_overrides(args.ipu_config_overrides or ""), "seed": args.seed}
    if args.gradient_accumulation_steps:
        changes["gradient_accumulation_steps"] = args.gradient_accumulation_steps
    if args.auto_loss_scaling:
        changes["auto_loss_scaling"] = True
    if args.gradient_checkpointing:
        changes["recompute_checkpoint_every_layer"] = True
    config.update(changes)
    if not args.n_ipu:
        return config
    for prefix in ("", "inference_"):
        width = reserved_ipus(getattr(config, f"{prefix}ipus_per_replica"))
        if args.n_ipu % width:
            raise UserError(f"A replica takes {width} IPUs, so n_ipu must be a multiple of that, not {args.n_ipu}.")
        if f"{prefix}replication_factor" not in changes:
            config.update({f"{prefix}replication_factor": args.n_ipu // width})
    return config


def single_ipu_config(config: IPUConfig, name: str, force: bool) -> IPUConfig:
    """The config for a model with no registered cut points, which is refused unless `force`."""
    if not force:
        raise UserError(
            f"{name} has no cut points for an IPU pipeline. Name its list of layers, as in "
            f"ipu_t5.trainer.register_model({name}, layers='encoder.layers'), or pass force_to_pipelined=True to put "
            "it whole on one IPU, or set use_cpu=True."
        )
    log.info(f"{name} isn't registered, so each replica is one IPU.")
    layout = ("layers_per_ipu", "ipus_per_replica", "splits_per_ipu")
    values = config.as_given()
    per_ipu = [name for name, value in values.items() if name.endswith(layout) or isinstance(value, list)]
    kept = {name: value for name, value in values.items() if name not in per_ipu}
    return IPUConfig(**kept, layers_per_ipu=[1])
