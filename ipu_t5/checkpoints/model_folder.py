"""Writing a model and its card into a user's folder, where only what ipu_t5 wrote may be replaced."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import re
from pathlib import Path
from typing import Collection, Iterable, Iterator, Mapping, Sequence

from ipu_t5.checkpoints import peft_format, tokenizer_files, weights
from ipu_t5.checkpoints.attachments import OWN_FILES
from ipu_t5.checkpoints.checksums import file_checksum
from ipu_t5.checkpoints.migration import released_export_files, released_trainer_files
from ipu_t5.core import hub
from ipu_t5.core.atomic_files import file_names, output_file, staged_files, write_errors
from ipu_t5.core.errors import UserError
from ipu_t5.core.json_files import write_json
from ipu_t5.core.logging import log

CARD_FILE = "README.md"
MANIFEST_FILE = "export_checksums.json"  # By which a later call knows the files that it may replace.
_CONFIG_FILES = (weights.CONFIG_FILE, weights.PEFT_CONFIG_FILE)  # Without one, no library loads a folder.
# A model has some of these, and the rest are deleted, since they would be loaded in place of its own or over them.
_MODEL_FILES = (
    *OWN_FILES,
    *tokenizer_files.FILES,
    *weights.WEIGHT_FILES,
    weights.CONFIG_FILE,
    weights.GENERATION_CONFIG_FILE,
    *peft_format.FILES,
)
_SHARD = re.compile(r"(pytorch_)?model-\d+-of-\d+\.(safetensors|bin)")
_SIGNATURE = b"\n<!-- Written by ipu_t5, which replaces this file only if it hasn't been edited: "

Manifest = Mapping[str, Iterable[str]]  # For each file, the checksums that it may have.


@contextlib.contextmanager
def staged_model(folder: Path, overwrite: bool, remedy: str) -> Iterator[Path]:
    """Yields a staging folder for a model's files, which then replace those of the model in `folder`.

    Unless `overwrite`, it refuses to replace or delete a file that isn't as ipu_t5 wrote it, and gives the `remedy`.
    """
    if not overwrite:
        check_no_loss(folder, foreign_files(folder, _MODEL_FILES), remedy)
    with replacing_model(folder, _MODEL_FILES) as staging:
        yield staging
        if not overwrite:
            check_no_loss(folder, foreign_files(folder, file_names(staging) - set(_MODEL_FILES)), remedy)


@contextlib.contextmanager
def replacing_model(folder: Path, obsolete: Collection[str]) -> Iterator[Path]:
    """`staged_model` for a caller that makes its own checks. The files named in `obsolete` are deleted."""
    with write_errors("the model", folder), staged_files(folder, obsolete, (MANIFEST_FILE, *_CONFIG_FILES)) as staging:
        yield staging
        written = {name: [file_checksum(staging / name)] for name in file_names(staging)}
        replaced = {*written, *obsolete}
        present = _checksums(folder, replaced)
        kept = {name: sums for name, sums in _manifest(folder).items() if name not in replaced}
        write_json(staging / MANIFEST_FILE, {**kept, **written})
        # If it is killed while the files are moved in, the mixture can't be loaded, and the next call may replace it.
        with output_file(folder / MANIFEST_FILE) as path:
            write_json(path, {**kept, **{name: present.get(name, []) + written.get(name, []) for name in replaced}})
        for name in replaced.intersection(_CONFIG_FILES):
            (folder / name).unlink(missing_ok=True)


def foreign_files(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of `names` that are in `folder`, and aren't as ipu_t5 wrote them."""
    manifest = _manifest(folder)
    return [name for name, (checksum,) in _checksums(folder, names).items() if checksum not in manifest.get(name, ())]


def check_no_loss(folder: Path, foreign: Sequence[str], remedy: str) -> None:
    """Refuses a save that would replace or delete these files of the user's, if there are any."""
    if foreign:
        raise UserError(
            f"{folder} has files that ipu_t5 didn't write, or that have been changed since, and saving a model there "
            f"would replace or delete them: {', '.join(foreign)}. {remedy}"
        )


def write_card(folder: Path, card: str) -> None:
    """Writes the model card. One that has been edited is kept, and the new one goes beside it."""
    numbered = (f"README.generated.{number}.md" for number in itertools.count(2))
    paths = (folder / name for name in itertools.chain([CARD_FILE, "README.generated.md"], numbered))
    free = next(path for path in paths if not path.exists() or (path.is_file() and _is_unedited(path.read_bytes())))
    if free.name != CARD_FILE:
        log.warning(f"Keeping {folder / CARD_FILE}, which may have your edits. The new model card is {free.name}.")
    with output_file(free) as temporary:
        temporary.write_bytes(_signed(card.encode(errors="replace")))


def push_model(folder: Path, repository: str, private: bool, message: str, token: str | None = None) -> str:
    """Uploads the model that ipu_t5 saved in `folder`, its tokenizer and its card, but none of the folder's others.

    It replaces any model in the repository, whose tokenizer stays if `folder` has none. Returns the commit's address.
    """
    wanted = {*_manifest(folder), *tokenizer_files.FILES, MANIFEST_FILE, CARD_FILE}  # A script may save the tokenizer.
    names = [name for name in wanted if (folder / name).is_file()]
    kept = () if tokenizer_files.has_vocabulary(folder) else tokenizer_files.FILES

    def is_obsolete(name: str) -> bool:
        return (name in _MODEL_FILES and name not in kept) or bool(_SHARD.fullmatch(name))

    return hub.upload(folder, names, is_obsolete, repository, private, message, token)


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, list[str]]:
    """A manifest of those of `names` that are in `folder`."""
    present = [name for name in sorted(names) if (folder / name).exists()]
    for path in (folder / name for name in present):
        if not path.is_file():
            raise UserError(f"{path} is a folder, where a model has a file. Move it, or save the model elsewhere.")
    return {name: [file_checksum(folder / name)] for name in present}


def _manifest(folder: Path) -> Manifest:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(manifest := json.loads((folder / MANIFEST_FILE).read_bytes()), dict) and manifest:
            return manifest
    return _checksums(folder, released_export_files(folder) or released_trainer_files(folder))


def _signed(card: bytes) -> bytes:
    """The card with a closing comment that holds its hash, by which an edit shows."""
    return card + _SIGNATURE + hashlib.sha256(card).hexdigest()[:12].encode() + b" -->\n"


def _is_unedited(content: bytes) -> bool:
    return content == _signed(content.rpartition(_SIGNATURE)[0])
