"""Keeping this machine's absolute paths out of a saved model and its card, which are made to be shared."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from ipu_t5.core.json_files import read_json, write_json

_CONFIG_FILES = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "ipu_config.json")
_PATH_KEYS = ("name_or_path", "_file", "_dir")  # By their endings, since a label or a token may look like a path.
_ADAPTER_FILE, _BASE_KEY = "adapter_config.json", "base_model_name_or_path"


def is_absolute(value: Any) -> bool:
    return isinstance(value, (str, os.PathLike)) and Path(value).is_absolute()


def last_name(value: Any) -> Any:
    """The last part of an absolute path, or of each in a list. Any other value is left as it is."""
    if isinstance(value, list):
        return list(map(last_name, value))
    return Path(value).name if is_absolute(value) else value


def drop_from_configs(folder: Path) -> None:
    """Transformers notes where a model and its tokenizer were loaded from. Loading `folder` needs neither."""
    for path in (folder / name for name in _CONFIG_FILES if (folder / name).exists()):
        values = read_json(path)
        if (kept := _without_paths(values)) != values:
            write_json(path, kept)


def make_adapters_relative(folder: Path) -> None:
    """Each PEFT adapter then names a local base by the path from its own folder, and PEFT's card by its name.

    A checkpoint's is left as PEFT wrote it, so that `from_pretrained` finds its base from any working folder.
    """
    for path in (*folder.glob(_ADAPTER_FILE), *folder.glob(f"*/{_ADAPTER_FILE}")):
        values = read_json(path)
        if _is_in_checkpoint(path, folder) or not is_absolute(base := values.get(_BASE_KEY)):
            continue
        relative = Path(os.path.relpath(base, path.parent)).as_posix()
        write_json(path, {**values, _BASE_KEY: relative})
        if (card := folder / "README.md").exists():
            card.write_text(card.read_text(encoding="utf-8").replace(base, last_name(base)), encoding="utf-8")


def _is_in_checkpoint(path: Path, folder: Path) -> bool:
    """One that is being written has a prefix."""
    return any(re.search(r"checkpoint-\d+$", name) for name in (folder.name, path.parent.name))


def _without_paths(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {key: _without_paths(x) for key, x in values.items() if not (key.endswith(_PATH_KEYS) and is_absolute(x))}
