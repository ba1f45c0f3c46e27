"""A JSON Lines file whose entries each belong to a step."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, Sequence

from ipu_t5.history.files import append_whole, replace_whole
from ipu_t5.messages import log

Entry = Dict[str, Any]


@dataclass(frozen=True)
class StepLines:
    path: Path

    def read(self, is_sound: Callable[[Entry], bool] = bool) -> list[Entry]:
        """Leaves out a last line that is still being written, and warns of any other that makes no sense."""
        entries, damaged = [], []
        for number, (line, entry) in enumerate(self._lines(), start=1):
            if entry is not None and is_sound(entry):
                entries.append(entry)
            elif line.strip():
                damaged.append(number)
        if damaged:
            log.warning(f"Skipping {len(damaged)} damaged lines of {self.path}, of which line {damaged[0]} is first.")
        return entries

    def append(self, entries: Sequence[Entry]) -> None:
        if self._is_torn():
            self.drop(lambda entry: False)
        append_whole(self.path, "".join(f"{json.dumps(entry, allow_nan=False)}\n" for entry in entries).encode())

    def drop(self, is_stale: Callable[[Entry], bool]) -> None:
        """Also removes a torn last line. Lines that someone else has put there are kept."""
        if self._is_torn() or any(entry and is_stale(entry) for _, entry in self._lines()):
            replace_whole(self.path, (line for line, entry in self._lines() if not (entry and is_stale(entry))))

    def _is_torn(self) -> bool:
        if not self.path.exists() or not self.path.stat().st_size:
            return False
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"

    def _lines(self) -> Iterator[tuple[bytes, Entry | None]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                entry = _parsed(line)
                if line.endswith(b"\n"):
                    yield line, entry
                elif entry:
                    yield line + b"\n", entry


def _parsed(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) and isinstance(entry.get("step"), int) else None
