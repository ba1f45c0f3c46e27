"""TensorBoard's event files, which can be appended to and amended.

TensorBoard's and tensorboardX's writers can only begin a new file, and their `purge_step` hides every tag from that
step on. Evaluating an old checkpoint would then hide the results of all later ones. So we take TensorBoard's messages,
and frame them ourselves: a length, its checksum, the message, and its checksum.
"""

from __future__ import annotations

import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping, Sequence, Tuple

from ipu_t5.core.atomic_files import atomic_append, atomic_write

if TYPE_CHECKING:
    from tensorboard.compat.proto.event_pb2 import Event

Scalars = Tuple[int, Mapping[str, float]]  # A step, and its values by tag.

_NAME = "events.out.tfevents.{}.ipu_t5"
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")


@dataclass(frozen=True)
class EventFile:
    """Our one event file in a folder. Those of other programs, such as Mesh, are left alone."""

    folder: Path

    def append(self, rows: Iterable[Scalars]) -> None:
        if records := list(_records(rows)):
            self.folder.mkdir(parents=True, exist_ok=True)
            path = self._existing() or self._next_path()
            is_new = not path.exists() or not path.stat().st_size
            atomic_append(path, b"".join(_with_preamble(records) if is_new else (record for _, record in records)))

    def amend(self, is_stale: Callable[[int, str], bool], rows: Sequence[Scalars] = ()) -> None:
        """Removes a partial end and the events that `is_stale` picks by step and first tag, and merges in `rows`."""
        path = self._existing()
        if path is None:
            return self.append(rows)
        kept = []
        unchanged_bytes = 0
        for record, event in _read(path):
            if event.summary.value:
                if is_stale(event.step, event.summary.value[0].tag):
                    continue
                kept.append((event.step, record))
            unchanged_bytes += len(record)
        # TensorBoard takes a step that goes backwards for a restart, and hides the later ones.
        in_order = not kept or all(step >= kept[-1][0] for step, _ in rows)
        if in_order and unchanged_bytes == path.stat().st_size:
            return self.append(rows)
        atomic_write(path, _with_preamble(sorted([*kept, *_records(rows)], key=lambda pair: pair[0])))
        path.rename(self._next_path())  # A TensorBoard that is running reads a file once, and moves on to later names.

    def _existing(self) -> Path | None:
        return max(self.folder.glob(_NAME.format("[0-9]" * 10)), default=None)

    def _next_path(self) -> Path:
        existing = self._existing()
        earliest = int(existing.name.split(".")[-2]) + 1 if existing else 0
        return self.folder / _NAME.format(f"{max(int(time.time()), earliest):010}")


def _with_preamble(records: Sequence[tuple[int, bytes]]) -> Iterator[bytes]:
    if records:
        yield _record(file_version="brain.Event:2")
        # Has a running TensorBoard forget what it has read, from this step on, in the file that this one replaces.
        yield _record(step=records[0][0], session_log={"status": "START"})
        yield from (record for _, record in records)


def _records(rows: Iterable[Scalars]) -> Iterator[tuple[int, bytes]]:
    for step, values in rows:
        if scalars := [{"tag": tag, "simple_value": value} for tag, value in values.items()]:
            yield step, _record(step=step, summary={"value": scalars})


def _record(**fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event

    message = Event(wall_time=time.time(), **fields).SerializeToString()
    return _header(len(message)) + message + _CHECKSUM.pack(_checksum(message))


def _header(length: int) -> bytes:
    return _HEADER.pack(length, _checksum(struct.pack("<Q", length)))


def _read(path: Path) -> Iterator[tuple[bytes, Event]]:
    """Each record with its event, up to the first that isn't whole. TensorBoard reads no further either."""
    from tensorboard.compat.proto.event_pb2 import Event

    with path.open("rb") as file:
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, _ = _HEADER.unpack(header)
            if header != _header(length):
                return
            message, checksum = file.read(length), file.read(_CHECKSUM.size)
            if checksum != _CHECKSUM.pack(_checksum(message)):
                return
            yield header + message + checksum, Event.FromString(message)


def _checksum(data: bytes) -> int:
    """CRC-32C, masked as the format asks."""
    import google_crc32c

    value = google_crc32c.value(data)
    return ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF
