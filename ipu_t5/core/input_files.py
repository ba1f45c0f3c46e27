"""Opening a user's file, however it is compressed or encoded. Tables, texts and gin files are all read through this."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import itertools
import json
import re
import sys
import zipfile
from pathlib import Path, PurePosixPath
from typing import IO, Iterator

from ipu_t5.core.errors import UserError, first_line
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import setting

MAX_LINE_CHARACTERS = 50_000_000
MAX_EXPANSION = 100  # Text compresses some 3 to 20 times.
ALWAYS_ALLOWED_BYTES = 100_000_000
MAX_BAD_LINES = 5  # How many an error names.
UNDECODED = re.compile("[\udc80-\udcff]")  # What stands for a byte that the encoding doesn't have.

_CHUNK_BYTES = 1 << 16
_SAMPLE_CHUNKS = 3
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|bz2|xz|zst|lz4)$")


class NotTextError(UserError):
    """A file that isn't text in its encoding. `cause` is the message without its advice to set `encoding`."""

    cause = ""

    @classmethod
    def of(cls, cause: str) -> NotTextError:
        error = cls(f"{cause} Save it as UTF-8 text, or set {setting('encoding')}.")
        error.cause = cause
        return error


class InputFile:
    """A user's file, perhaps compressed or zipped. It can be read any number of times, even if it is a pipe.

    Args:
        path: The file.
        encoding: Its text encoding, or None to detect that.
        quiet: Leaves a detected encoding out of the log.

    Attributes:
        suffix: The extension of what is inside, such as ".csv" for "a.csv.gz".
        start: The first decompressed bytes.
        size: The number of decompressed bytes.
    """

    def __init__(self, path: Path, encoding: str | None = None, quiet: bool = False):
        self.name = str(path)
        self._path = path
        self._stated_encoding = encoding
        self._quiet = quiet
        # Each decompressor has errors of its own. Going through the whole file now meets any of them before other work.
        with self._refusing(Exception):
            self._piped = None if path.is_file() else path.read_bytes()
            self._stored_size = path.stat().st_size if self._piped is None else len(self._piped)
            self._member = self._zipped_file()
            with self._open_stored() as stored, self._decompress(stored) as stream:
                self.is_compressed = stream is not stored
                self.start = stream.read(_CHUNK_BYTES)
            self.size = 0 if self.is_compressed else self._stored_size
            for chunk in self.chunks() if self.is_compressed else ():
                self.size += len(chunk)
                self.check_expanded_size(self.size)
        self.suffix = uncompressed_suffix(self._member or path.name)

    def check_expanded_size(self, size: int) -> None:
        """Refuses a small file that holds a vast amount."""
        if size > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * self._stored_size):
            raise UserError(
                f"{self.name} expands beyond the limit: to over {ALWAYS_ALLOWED_BYTES:,} bytes, and {MAX_EXPANSION} "
                "times its size. If it should be so large, save it uncompressed, as CSV or JSON Lines."
            )

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the decompressed bytes."""
        with self._refusing(OSError), self._open_stored() as stored, self._decompress(stored) as stream:
            yield stream

    def chunks(self) -> Iterator[bytes]:
        """The decompressed bytes, a piece at a time."""
        with self.open() as stream:
            yield from iter(functools.partial(stream.read, _CHUNK_BYTES), b"")

    @functools.cached_property
    def encoding(self) -> str:
        """The stated encoding, or else the one that the library finds in a sample."""
        if self._stated_encoding:
            return self._stated_encoding
        # The sample starts where there is something to judge: plain ASCII is the same in nearly every encoding.
        chunks = itertools.dropwhile(lambda chunk: chunk.isascii() and 0 not in chunk, self.chunks())
        found = _detect_encoding(b"".join(itertools.islice(chunks, _SAMPLE_CHUNKS)))
        if not found:
            raise NotTextError.of(f"{self.name} is binary, or text whose encoding can't be told.")
        name = codecs.lookup(found).name
        if name in ("ascii", "utf-8", "utf-8-sig"):
            return "utf-8"
        if not self._quiet:
            log.info(f"{self.name} is read as {name}.")
        return name

    def lines(self, newline: str | None = None, strict: bool = True) -> Iterator[str]:
        """The decoded lines. Each but the last ends in "\\n", however the file ends it.

        Args:
            newline: As for `open`.
            strict: Refuses bytes that the encoding doesn't have. Otherwise they are left in, as `UNDECODED`.
        """
        for number, line in self.pieces(newline, strict):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{self.name}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters. "
                    "Put each example on its own line, as JSON Lines does."
                )
            yield line.lstrip("\ufeff")  # Files joined by `cat` have a byte order mark on later lines too.

    def pieces(self, newline: str | None = None, strict: bool = True) -> Iterator[tuple[int, str]]:
        """As `lines`, with their numbers, but a line beyond the limit comes in pieces."""
        number = 1
        bad: list[int] = []
        encoding = self.encoding
        with self.open() as stream, io.TextIOWrapper(stream, encoding, "surrogateescape", newline) as text:
            try:
                for piece in iter(functools.partial(text.readline, MAX_LINE_CHARACTERS + 1), ""):
                    if "\0" in piece:
                        raise NotTextError.of(f"{self.name}, line {number}: a zero byte, so it is binary, or UTF-16.")
                    if strict and not piece.isascii() and UNDECODED.search(piece):
                        bad.append(number)
                        if len(bad) == MAX_BAD_LINES:
                            break
                    if not bad:
                        yield number, piece
                    number += piece[-1] == "\n"
            except UnicodeError:  # Nothing can stand in for a broken character of UTF-16.
                bad.append(number)
        if bad:
            others = f", nor {', '.join(f'line {number}' for number in bad[1:])}" if bad[1:] else ""
            raise NotTextError.of(f"{self.name}, line {bad[0]} isn't {encoding.upper()}{others}.")

    @contextlib.contextmanager
    def _refusing(self, errors: type[Exception]) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except errors as error:
            raise UserError(
                f"Can't read {self.name}: {first_line(error)}. Copy it again, or if it is compressed, unpack it."
            ) from None

    @contextlib.contextmanager
    def _open_stored(self) -> Iterator[IO[bytes]]:
        if self._piped is not None:
            yield io.BytesIO(self._piped)
            return
        # Without its name, so that xopen goes by the content: browsers unpack a ".gz" and keep the name.
        with self._path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as unnamed:
            yield unnamed

    def _decompress(self, stored: IO[bytes]) -> IO[bytes]:
        from xopen import xopen

        return xopen(zipfile.ZipFile(stored).open(self._member) if self._member else stored, "rb", threads=0)

    def _zipped_file(self) -> str | None:
        """The name of the one file in a zip archive. None for other files, and for documents that are zips inside."""
        with self._open_stored() as stored:
            if stored.read(4) != b"PK\x03\x04":
                return None
            try:
                names = zipfile.ZipFile(stored).namelist()
            except zipfile.BadZipFile:
                raise UserError(f"{self.name} is a zip or xlsx file that is cut short. Copy it again.") from None
        if "[Content_Types].xml" in names or "mimetype" in names:
            return None
        files = [name for name in names if not name.endswith("/") and not PurePosixPath(name).name.startswith(".")]
        if len(files) != 1:
            raise UserError(f"{self.name} is a zip of {len(files)} files, {files!r:.200}. Unzip it, and name yours.")
        return files[0]


def uncompressed_suffix(name: str) -> str:
    """The extension of what is inside a file of this name, such as ".csv" for "a.csv.gz"."""
    return Path(_COMPRESSED_SUFFIX.sub("", name.lower())).suffix


def _detect_encoding(sample: bytes) -> str | None:
    if sys.version_info < (3, 10):  # chardet 7 doesn't run there, and the detectors that do can mistake even UTF-8.
        return json.detect_encoding(sample)  # UTF-8, UTF-16 or UTF-32.
    import chardet

    # Left to choose among DOS's and mainframes' code pages too, it takes a lone "£" for one of theirs.
    return chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
