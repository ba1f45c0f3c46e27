"""The migration from format 1, which is made as a checkpoint's state is read. It changes no file.

Format 1 kept a run's template, and its settings in full, only in the `operative_config.gin` beside its checkpoints.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from pathlib import Path
from typing import Any, Iterator, Mapping

from ipu_t5.checkpoints.gin_parser import CONFIG_FILE, OURS_BESIDE_MESH, Bindings, Macro, Reference, read_bindings
from ipu_t5.core.errors import UserError

_IN_WORDS = ("optimizer", "objective", "learning_rate_schedule", "lora", "text_policy", "validation")
_NOT_SETTINGS = ("model_dir", "model_spec", "vocabulary")


def from_format_1(state: Mapping[str, Any], checkpoint: Path) -> dict[str, Any]:
    """The same state in format 2, with typed `settings`, and an `inference` config in place of that file."""
    described, record = state.get("settings", {}), _record(checkpoint.resolve().parent)
    # The state has the settings too, but in words. They serve for a checkpoint that was copied away from its record.
    settings = {name: _from_words(value) if name in _IN_WORDS else value for name, value in described.items()}
    settings.pop("estimator", None)
    if re.fullmatch(r"<lambda>|\w+", str(settings.get("variable_filter") or "")):  # A pattern, or a function's name.
        settings["variable_filter"] = _code(settings["variable_filter"])
    settings.update(_arguments("Model", "", record))
    # The record is of the run's latest call, and these are the checkpoint's own.
    settings.update({name: described[name] for name in ("sequence_length", "seed") if name in described})
    tasks = [record.get(f"{method}.mixture_or_task_name", None) for method in ("train", "finetune")]
    templates = [template for task in tasks if task for template in _templates(_json(task, record))]
    lengths = settings.get("sequence_length")
    return {
        **state,
        "format_version": 2,
        "settings": {name: value for name, value in settings.items() if name not in _NOT_SETTINGS},
        "inference": {"templates": list(dict.fromkeys(templates)), "sequence_length": lengths, "lengths": lengths},
    }


def _record(run: Path) -> Bindings:
    for path in (run / OURS_BESIDE_MESH, run / CONFIG_FILE):
        with contextlib.suppress(OSError, UserError):
            return _parsed(path, path.stat().st_mtime_ns, path.stat().st_ino)
    return Bindings()


@functools.lru_cache(maxsize=8)
def _parsed(path: Path, *version: int) -> Bindings:
    return read_bindings(path)


def _arguments(name: str, scope: str, record: Bindings) -> dict[str, Any]:
    own = (binding for binding in record if binding.argument and (binding.scope, binding.name) == (scope, name))
    return {binding.argument: _json(binding.value, record) for binding in own}


def _json(value: Any, record: Bindings) -> Any:
    """As `RunSettings.to_json` writes it."""
    if isinstance(value, Reference) and value.is_called:
        return {"@": value.name, **_arguments(value.name, value.selector.rpartition("/")[0], record)}
    if isinstance(value, (Reference, Macro)):
        return _code(value.name if isinstance(value, Reference) else "a Python object")
    if isinstance(value, (list, tuple)):
        return [_json(item, record) for item in value]
    if isinstance(value, dict) and not all(isinstance(key, str) and key != "@" for key in value):
        return {"@": "dict", "items": _json(list(value.items()), record)}
    return value


def _code(name: Any) -> dict[str, Any]:
    return {"@": None, "was": str(name)}


def _from_words(described: Any) -> Any:
    """From text such as "AdamW(eps=1e-08)", or a function's name."""
    if not isinstance(described, str):
        return list(map(_from_words, described)) if isinstance(described, list) else described
    try:
        call: Any = ast.parse(described, mode="eval").body
        return {"@": call.func.id, **{keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}}
    except (AttributeError, SyntaxError, ValueError):
        return _code(described)


def _templates(task: Any) -> Iterator[Any]:
    """Those of a recorded Task, of a Mixture's members, or of a (member, rate) pair. Rate 0 is only evaluated."""
    if isinstance(task, list):
        yield from _templates(task[0]) if task[1] else ()
    elif isinstance(task, dict) and task["@"] == "add_mixture":
        yield from (template for member in task["tasks"] for template in _templates(member))
    else:
        yield task.get("inputs") if isinstance(task, dict) and task["@"] == "add_task" else None
