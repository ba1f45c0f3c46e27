"""Opening a file as bytes or lines, detecting its compression and its text encoding."""

from __future__ import annotations

import codecs
import contextlib
import functools
import gzip
import io
import re
import zlib
from pathlib import Path
from typing import IO, Any, Iterator

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.data.tables.table import MAX_LINE_CHARACTERS, ColumnRequest, pluralize

_CHUNK_BYTES = 1 << 20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's, which it begins with.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")  # How "surrogateescape" stands in for a byte.
_DECODED = re.compile("[^\0-\x7f\udc80-\udcff]")
# Western text has its accents among plain letters. Russian, Greek or Chinese is all high bytes.
_OTHER_SCRIPT = re.compile("[\udcc0-\udcff][\udc80-\udcff]{3}")


class File:
    """A user's file, perhaps gzipped. It can be read any number of times, even if it is a pipe."""

    def __init__(self, path: Path, request: ColumnRequest):
        self.name = str(path)
        self._path = path
        self._request = request
        self.suffix = Path(re.sub(r"\.gz(ip)?$", "", path.name.lower())).suffix
        self._piped = None if path.is_file() else path.read_bytes()

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        try:
            with self._path.open("rb") if self._piped is None else io.BytesIO(self._piped) as raw:
                is_gzip = raw.read(2) == b"\x1f\x8b"
                raw.seek(0)
                stream: Any = gzip.GzipFile(fileobj=raw) if is_gzip else raw
                yield stream
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"Can't read {self.name}: {first_line(error)}. Check it, or copy it again.") from None

    @functools.cached_property
    def start(self) -> bytes:
        """The first bytes, by which its format is told."""
        with self.open() as stream:
            return stream.read(4096)

    def texts(self) -> Iterator[str]:
        """Each line, stripped. Among LFs a lone CR ends no line, since that would shift every later text."""
        has_lf = any(line.endswith("\n") for line in self.lines(newline=""))
        count, first = 0, 0
        for number, text in enumerate(map(str.strip, self.lines("\n" if has_lf else None)), start=1):
            if "\r" in text:
                count += 1
                first = first or number
            yield text
        if count:
            self._request.note(
                f"{self.name}: kept a carriage return (CR) as text in {pluralize(count, 'line')}, the first at line "
                f"{first}. If it should end a line, save the file with one kind of line end."
            )

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """The decoded lines. Each but the last ends in "\\n", however the file ends it. `newline` is as for `open`."""
        encoding = self._encoding
        try:
            yield from self._lines(encoding, "strict", newline)
        except UnicodeError:
            number = 0
            with contextlib.suppress(UnicodeError):  # UTF-16 without its mark fails however it is asked.
                number = next(n for n, line in enumerate(self._lines(encoding, "replace"), 1) if "\ufffd" in line)
            raise UserError(
                f"{self.name}, line {number or 1} isn't valid {encoding}. Save it as UTF-8, or set encoding."
            ) from None

    def has_quotes(self) -> bool:
        return any(b'"' in chunk for chunk in self._chunks())

    def _chunks(self) -> Iterator[bytes]:
        with self.open() as stream:
            yield from iter(lambda: stream.read(_CHUNK_BYTES), b"")

    def _lines(self, encoding: str, errors: str, newline: str | None = None) -> Iterator[str]:
        with self.open() as stream, io.TextIOWrapper(stream, encoding, errors, newline) as text:
            for number, line in enumerate(iter(functools.partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise UserError(
                        f"{self.name}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters. "
                        "Put each example on its own line, as JSON Lines does."
                    )
                if "\0" in line:
                    raise UserError(
                        f"{self.name}, line {number}: a zero byte, which text doesn't have. "
                        "Remove it, or if the file is UTF-16, set encoding='utf-16-le'."
                    )
                yield line.lstrip("\ufeff")  # Files joined by `cat` have a mark on later lines too.

    @functools.cached_property
    def _encoding(self) -> str:
        marked = next((name for mark, name in _BYTE_ORDER_MARKS.items() if self.start.startswith(mark)), None)
        if stated := self._request.options.encoding or marked:
            return stated
        even, odd = self.start[::2].count(0), self.start[1::2].count(0)
        if abs(even - odd) > max(1, len(self.start) // 20):  # Half of each ASCII character in UTF-16 is zero.
            return "utf-16-be" if even > odd else "utf-16-le"
        try:
            for _ in codecs.iterdecode(self._chunks(), "utf-8"):
                pass
        except UnicodeDecodeError:
            self._check_windows_1252()
            return "cp1252"
        return "utf-8"

    def _check_windows_1252(self) -> None:
        """Raises if anything speaks against Windows-1252, in which nearly any bytes are valid."""
        place = sample = ""
        has_utf8 = has_other_script = False
        for number, line in enumerate(self._lines("utf-8", "surrogateescape"), 1):
            if line.isascii():
                continue
            if not place and (found := _UNDECODED.search(line)):
                place = f"{self.name}, line {number}: byte 0x{ord(found[0]) - 0xDC00:02X} isn't valid UTF-8"
                near = line[max(0, found.start() - 15) : found.end() + 15].strip()
                sample = near.encode(errors="surrogateescape").decode("cp1252", "replace")
            has_utf8 = has_utf8 or bool(_DECODED.search(line))
            has_other_script = has_other_script or bool(_OTHER_SCRIPT.search(line))
            if place and (has_utf8 or has_other_script):
                raise UserError(
                    f"{place}, and the file doesn't look like Windows-1252 either. "
                    "Mend that line, save the file as UTF-8, or set encoding, as in encoding='cp1251'."
                )
        self._request.note(f"{place}, so the file is read as Windows-1252: {sample!r}. If that is wrong, set encoding.")
