"""Where public data sets come from: `IPU_T5_DATA_DIR`, or else the hub's parquet files."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

from ipu_t5.core import hub
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.data.prompts import Record
from ipu_t5.data.text_files import read_lines

DATA_DIR_VARIABLE = "IPU_T5_DATA_DIR"

Read = Callable[..., Iterable[Record]]  # Takes a layout's paths.


class FileLayout(NamedTuple):
    """Files under the data folder that together hold one split."""

    names: Sequence[str]
    read: Read


class Found(NamedTuple):
    paths: Sequence[Path]
    read: Read

    def version(self) -> str:
        """Changes whenever the files do."""
        return repr([(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in self.paths])


@dataclass(frozen=True)
class HubFiles:
    """The files `<prefix>-00000-of-00003.parquet` and so on, in a data set's repository."""

    repository: str
    prefix: str

    def cached(self) -> list[Path] | None:
        import huggingface_hub.constants

        folder = Path(huggingface_hub.constants.HF_HUB_CACHE, f"datasets--{self.repository.replace('/', '--')}")
        for first in folder.glob(f"snapshots/*/{self.prefix}-00000-of-{'[0-9]' * 5}.parquet"):
            count = int(first.stem[-5:])
            paths = [path for name in self._names(count) if (path := hub.cached(self.repository, name, "dataset"))]
            if len(paths) == count:
                return paths
        return None

    def fetch(self) -> list[Path]:
        if paths := self.cached():
            return paths
        try:
            return self._download(1)
        except NotFoundError:
            if (count := self._count_shards()) > 1:
                return self._download(count)
            raise

    def _names(self, count: int) -> list[str]:
        return [f"{self.prefix}-{index:05}-of-{count:05}.parquet" for index in range(count)]

    def _download(self, count: int) -> list[Path]:
        return [hub.fetch(self.repository, [name], repo_type="dataset") for name in self._names(count)]

    def _count_shards(self) -> int:
        import huggingface_hub

        try:
            api = huggingface_hub.HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
            names = api.list_repo_files(self.repository, repo_type="dataset")
        except Exception:  # The download has failed already, and its error says why.
            return 0
        return sum(bool(re.fullmatch(rf"{re.escape(self.prefix)}-\d+-of-\d+\.parquet", name)) for name in names)


@dataclass(frozen=True)
class PublicSplit:
    """One split's possible places, best first. Each gives records with the same fields."""

    layouts: Sequence[FileLayout]
    hub_files: HubFiles
    published_rows: int | None = None

    def local(self) -> Found | None:
        folder = data_dir()
        for names, read in self.layouts:
            if folder and all((folder / name).exists() for name in names):
                return Found([folder / name for name in names], read)
        return None

    def is_available_offline(self) -> bool:
        """Whether reading it needs no download."""
        return bool(self.local() or self.hub_files.cached())

    def find(self) -> Found:
        """Downloads it if need be."""
        try:
            return self.local() or Found(self.hub_files.fetch(), read_parquet)
        except NotFoundError as error:
            folder, names = data_dir(), self.layouts[0].names
            wanted = " and ".join(names)
            if folder:
                remedy = f"Put it at {' and '.join(str(folder / name) for name in names)}"
            else:
                remedy = f"Put it in a folder, as {wanted}, and set {DATA_DIR_VARIABLE} to that folder"
            raise NotFoundError(
                f"Found no {wanted} under {DATA_DIR_VARIABLE} ({folder or 'not set'}), and {error}. {remedy}."
            ) from None


def data_dir() -> Path | None:
    folder = os.environ.get(DATA_DIR_VARIABLE)
    return Path(folder).expanduser().absolute() if folder else None


def read_parquet(*paths: Path) -> Iterator[Record]:
    import pyarrow.parquet

    for path in paths:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=4096):
            yield from batch.to_pylist()


def read_json_lines(path: Path) -> Iterator[Any]:
    for number, line in enumerate(read_lines(path), start=1):
        try:
            if line.strip():
                yield json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {number} isn't JSON ({error.msg}). Download the file again.") from None
