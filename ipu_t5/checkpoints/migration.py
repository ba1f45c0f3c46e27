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

from ipu_t5.checkpoints.gin_parser import (
    OPERATIVE_CONFIG_FILE,
    OWN_OPERATIVE_CONFIG_FILE,
    Bindings,
    Macro,
    Reference,
    read_bindings,
)
from ipu_t5.core.errors import UserError

_SAVED_AS_TEXT = ("optimizer", "objective", "learning_rate_schedule", "lora", "text_policy", "validation")
_NOT_SETTINGS = ("model_dir", "model_spec", "vocabulary")


def from_format_1(state: Mapping[str, Any], checkpoint: Path) -> dict[str, Any]:
    """The same state in format 2, with typed `settings`, and an `inference` config in place of that file."""
    described = state.get("settings", {})
    bindings = _operative_config(checkpoint.resolve().parent)
    # The state has the settings too, but as text. They serve for a checkpoint that was copied out of its run.
    settings = {name: _parse_repr(value) if name in _SAVED_AS_TEXT else value for name, value in described.items()}
    settings.pop("estimator", None)
    if re.fullmatch(r"<lambda>|\w+", str(settings.get("variable_filter") or "")):  # A pattern, or a function's name.
        settings["variable_filter"] = _unstorable(settings["variable_filter"])
    settings.update(_arguments("Model", "", bindings))
    # The operative config is of the run's latest call, and these are the checkpoint's own.
    settings.update({name: described[name] for name in ("sequence_length", "seed") if name in described})
    tasks = [bindings.get(f"{method}.mixture_or_task_name", None) for method in ("train", "finetune")]
    templates = [template for task in tasks if task for template in _templates(_to_json(task, bindings))]
    lengths = settings.get("sequence_length")
    return {
        **state,
        "format_version": 2,
        "settings": {name: value for name, value in settings.items() if name not in _NOT_SETTINGS},
        "inference": {"templates": list(dict.fromkeys(templates)), "sequence_length": lengths, "lengths": lengths},
    }


def _operative_config(run: Path) -> Bindings:
    for path in (run / OWN_OPERATIVE_CONFIG_FILE, run / OPERATIVE_CONFIG_FILE):
        with contextlib.suppress(OSError, UserError):
            return _parsed(path, path.stat().st_mtime_ns, path.stat().st_ino)
    return Bindings()


@functools.lru_cache(maxsize=8)
def _parsed(path: Path, *version: int) -> Bindings:
    """A file's bindings. `version` only keys the cache."""
    return read_bindings(path)


def _arguments(name: str, scope: str, bindings: Bindings) -> dict[str, Any]:
    """The arguments that are bound for a configurable in a scope, as JSON."""
    own = (binding for binding in bindings if binding.argument and (binding.scope, binding.name) == (scope, name))
    return {binding.argument: _to_json(binding.value, bindings) for binding in own}


def _to_json(value: Any, bindings: Bindings) -> Any:
    """A gin value, as `RunSettings.to_json` writes it."""
    if isinstance(value, Reference) and value.is_called:
        return {"@": value.name, **_arguments(value.name, value.selector.rpartition("/")[0], bindings)}
    if isinstance(value, (Reference, Macro)):
        return _unstorable(value.name if isinstance(value, Reference) else "a Python object")
    if isinstance(value, (list, tuple)):
        return [_to_json(item, bindings) for item in value]
    if isinstance(value, dict) and not all(isinstance(key, str) and key != "@" for key in value):
        return {"@": "dict", "items": _to_json(list(value.items()), bindings)}
    return value


def _unstorable(name: Any) -> dict[str, Any]:
    """The mark for a setting that was Python code, and so couldn't be stored."""
    return {"@": None, "was": str(name)}


def _parse_repr(described: Any) -> Any:
    """A setting's JSON, from text such as "AdamW(eps=1e-08)" or a function's name."""
    if not isinstance(described, str):
        return list(map(_parse_repr, described)) if isinstance(described, list) else described
    try:
        call: Any = ast.parse(described, mode="eval").body
        return {"@": call.func.id, **{keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}}
    except (AttributeError, SyntaxError, ValueError):
        return _unstorable(described)


def _templates(task: Any) -> Iterator[Any]:
    """The templates of a recorded Task, a Mixture or a (member, rate) pair. A member at rate 0 is only evaluated."""
    if isinstance(task, list):
        yield from _templates(task[0]) if task[1] else ()
    elif isinstance(task, dict) and task["@"] == "add_mixture":
        yield from (template for member in task["tasks"] for template in _templates(member))
    else:
        yield task.get("inputs") if isinstance(task, dict) and task["@"] == "add_task" else None
