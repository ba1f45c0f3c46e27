"""`IPUConfig` as scripts use it: fetched with the hub's options, and changed in place."""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from ipu_t5.core.checks import PathLike
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean, first_line
from ipu_t5.estimators.ipu import config, config_file

_HUB_OPTIONS = ("cache_dir", "revision", "token", "force_download", "local_files_only")
_FIELDS = {field.name: field for field in dataclasses.fields(config.IPUConfig)}
_TRUTH = {**dict.fromkeys(("true", "1", "y", "yes"), True), **dict.fromkeys(("false", "0", "n", "no"), False)}


class IPUConfig(config.IPUConfig):
    """`ipu_t5.IPUConfig`, whose fields may also be assigned to. Each change is checked."""

    __hash__ = None  # type: ignore[assignment]

    def __setattr__(self, name: str, value: Any) -> None:
        self.update({name: value})

    @classmethod
    def from_pretrained(cls, name_or_path: PathLike, **overrides: Any) -> IPUConfig:
        """Reads an `ipu_config.json`: the file itself, its folder or a hub repository.

        It takes the hub's `cache_dir`, `revision`, `token` or `use_auth_token`, `force_download` and
        `local_files_only`. Other keywords override the file's fields.
        """
        overrides.setdefault("token", overrides.pop("use_auth_token", None))
        options = {name: value for name in _HUB_OPTIONS if (value := overrides.pop(name, None)) is not None}
        if options and _is_hub_name(name_or_path):
            name_or_path = _download(str(name_or_path), options)
        return cls(**super().from_pretrained(name_or_path, **overrides).as_given())

    def update(self, changes: dict[str, Any]) -> None:
        for name in changes.keys() - _FIELDS.keys():
            raise UserError(f"IPUConfig has no field {name!r}.{did_you_mean(name, _FIELDS) or ' Remove it.'}")
        values = {**self.as_given(), **changes}
        for prefix in ("", "inference_"):
            # A file states the count that its own split implies, which a new split replaces.
            if changes.get(f"{prefix}layers_per_ipu", [-1]) != [-1] and f"{prefix}ipus_per_replica" not in changes:
                values[f"{prefix}ipus_per_replica"] = None
        vars(self).update(vars(config.IPUConfig(**values)))

    def update_from_string(self, update_str: str) -> None:
        """Takes changes such as "device_iterations=4,layers_per_ipu=[3 3 3 3]"."""
        self.update(parse_overrides(update_str))


def parse_overrides(text: str) -> dict[str, Any]:
    changes = {}
    for item in filter(str.strip, re.split(r",(?![^\[]*\])", text)):  # A comma within a list doesn't end an item.
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise UserError(f"Can't read {item!r} as an IPUConfig override. Write name=value, with commas between.")
        changes[name] = _parse_value(value, _FIELDS[name].default if name in _FIELDS else "")
    return changes


def _parse_value(text: str, default: Any) -> Any:
    """What can't be read stays text, for the config to refuse by name."""
    if isinstance(default, str):
        return text
    if isinstance(default, bool):
        return _TRUTH.get(text.lower(), text)
    try:
        return None if text == "None" else json.loads(re.sub(r"(?<=\d)\s+(?=[-\d])", ",", text))
    except ValueError:
        return text


def _is_hub_name(name: PathLike) -> bool:
    return (
        isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.json)", name)) and not Path(name).exists()
    )


def _download(repository: str, options: dict[str, Any]) -> str:
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(repository, config_file.FILE_NAME, **options)
    except Exception as error:  # The hub's client raises several unrelated types.
        raise NotFoundError(
            f"{repository} isn't a local path, and the hub didn't supply its {config_file.FILE_NAME} "
            f"({first_line(error)}). Check the name, or use IPUConfig() to leave the layout to the planner."
        ) from None
