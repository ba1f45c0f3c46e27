"""JSON files, with errors that name the file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ipu_t5.core.errors import NotFoundError, UserError


def read_json(path: Path) -> Any:
    """Parses a JSON file of a model or checkpoint. One that is missing or invalid is a `UserError`."""
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise NotFoundError(f"{path} is missing. Copy the whole model folder, or use another checkpoint.") from None
    except ValueError as error:
        raise UserError(f"{path} isn't valid JSON ({error}). Restore it, or use another checkpoint.") from None


def write_json(path: Path, value: Any) -> None:
    """Writes indented JSON with sorted keys. It isn't atomic: see `atomic_files`."""
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n", encoding="utf-8")
