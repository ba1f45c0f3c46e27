"""Where public data sets come from: `IPU_T5_DATA_DIR`, or else the hub's parquet files."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

from ipu_t5.core.errors import NotFoundError, UserError, first_line
from ipu_t5.data.prompts import Record
from ipu_t5.data.text_files import read_lines

DATA_DIR_VARIABLE = "IPU_T5_DATA_DIR"

ReadRecords = Callable[..., Iterable[Record]]  # Takes a layout's paths.


class FileLayout(NamedTuple):
    """Files under the data folder that together hold one split."""

    names: Sequence[str]
    read: ReadRecords


class SplitFiles(NamedTuple):
    """The files that were found for a split, and the function that reads them."""

    paths: Sequence[Path]
    read: ReadRecords

    def version(self) -> str:
        """A value that changes whenever the files do."""
        return repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in self.paths])


@dataclass(frozen=True)
class HubFiles:
    """The files `<prefix>-00000-of-00003.parquet` and so on, in a data set's repository."""

    repository: str
    prefix: str

    def cached(self) -> list[Path] | None:
        """The shards, if all are in the hub's cache. It doesn't ask the network."""
        try:
            return self._shards(local_files_only=True)
        except NotFoundError:
            return None

    def fetch(self) -> list[Path]:
        """The shards, which are downloaded unless they are cached."""
        return self.cached() or self._shards(local_files_only=False)

    def _shards(self, local_files_only: bool) -> list[Path]:
        import huggingface_hub

        pattern = f"{self.prefix}-?????-of-?????.parquet"
        try:
            folder = huggingface_hub.snapshot_download(
                self.repository,
                repo_type="dataset",
                allow_patterns=pattern,
                local_files_only=local_files_only,
                endpoint=os.environ.get("HF_ENDPOINT"),
            )
        except Exception as error:  # The hub's client raises several unrelated types, which vary with its version.
            reason = f"{type(error).__name__}: {first_line(error)[:100]}"
        else:
            paths = sorted(Path(folder).glob(pattern))
            if paths and len(paths) == int(paths[0].stem[-5:]):  # Offline, it may return what was half downloaded.
                return paths
            reason = "shards are missing"
        raise NotFoundError(f"the Hugging Face hub didn't supply {self.repository}/{self.prefix}-*.parquet ({reason})")


@dataclass(frozen=True)
class PublicSplit:
    """Where one split of a public data set may be: local layouts, best first, and then the hub.

    Each gives records with the same fields.
    """

    layouts: Sequence[FileLayout]
    hub_files: HubFiles
    published_rows: int | None = None

    def local(self) -> SplitFiles | None:
        """The first layout whose files are all in the data folder."""
        folder = data_dir()
        for names, read in self.layouts:
            if folder and all((folder / name).exists() for name in names):
                return SplitFiles([folder / name for name in names], read)
        return None

    def is_available_offline(self) -> bool:
        """Whether reading it needs no download."""
        return bool(self.local() or self.hub_files.cached())

    def find(self) -> SplitFiles:
        """The split's files, which are downloaded if need be."""
        try:
            return self.local() or SplitFiles(self.hub_files.fetch(), read_parquet)
        except NotFoundError as error:
            folder = data_dir()
            names = self.layouts[0].names
            wanted = " and ".join(names)
            if folder:
                remedy = f"Put it at {' and '.join(str(folder / name) for name in names)}"
            else:
                remedy = f"Put it in a folder, as {wanted}, and set {DATA_DIR_VARIABLE} to that folder"
            raise NotFoundError(
                f"Found no {wanted} under {DATA_DIR_VARIABLE} ({folder or 'not set'}), and {error}. {remedy}."
            ) from None


def data_dir() -> Path | None:
    """The folder that `IPU_T5_DATA_DIR` names, if it is set."""
    folder = os.environ.get(DATA_DIR_VARIABLE)
    return Path(folder).expanduser().absolute() if folder else None


def read_parquet(*paths: Path) -> Iterator[Record]:
    """The records of some Parquet files, in order."""
    import pyarrow.parquet

    for path in paths:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=4096):
            yield from batch.to_pylist()


def read_json_lines(path: Path) -> Iterator[Any]:
    """The value on each line of a JSON Lines file. Blank lines are skipped."""
    for number, line in enumerate(read_lines(path), start=1):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {number} isn't JSON ({error.msg}). Download the file again.") from None
