"""Yelp's review sentences for sentiment transfer, in the layout of Li, Jia, He and Liang (2018)."""

from __future__ import annotations

from pathlib import Path

from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.input_files import UNDECODED, InputFile
from ipu_t5.data import public_datasets
from ipu_t5.data.attribute_dataset import AttributeDataset
from ipu_t5.data.attribute_splits import Pairs, References, Texts
from ipu_t5.data.text_files import read_lines

NAME = "yelp"
_ATTRIBUTES = ("negative", "positive")  # Their files end in .0 and .1.
_FILES = {"train": "sentiment.train", "validation": "sentiment.dev", "test": "sentiment.test"}


class Yelp(AttributeDataset):
    """The built-in Task `yelp`."""

    is_benchmark = True

    def __init__(self) -> None:
        super().__init__(NAME, lambda lenient: _Splits())

    def is_available_offline(self, split: str) -> bool:
        return _has_files(_FILES[split])


class _Splits:
    names = tuple(_FILES)

    def texts(self, split: str) -> Texts:
        """A split's sentences by attribute. Training leaves out those that the other splits have too."""
        others = [stem for stem in _FILES.values() if split == "train" and stem != _FILES[split] and _has_files(stem)]
        held_out = {line for stem in others for path in _paths(stem) for line in _lines(path)}
        return {
            name: [line for line in _lines(path) if line not in held_out]
            for name, path in zip(_ATTRIBUTES, _paths(_FILES[split]))
        }

    def references(self, split: str) -> References:
        if split != "test" or not _has_files("reference"):
            return {}
        texts = self.texts(split)
        found: References = {}
        for source, target, path in zip(_ATTRIBUTES, reversed(_ATTRIBUTES), _paths("reference")):
            rows = [line.partition("\t") for line in _lines(path)]
            if [text.strip() for text, _, _ in rows] != texts[source]:
                raise UserError(f"The first column of {path} isn't the test file's text. Use both as published.")
            more = _more_references(path.suffix, len(rows))
            found[source, target] = list(zip((rewrite for _, _, rewrite in rows), *more))
        return found

    def pairs(self) -> Pairs:
        return {}


def _more_references(suffix: str, count: int) -> list[list[str]]:
    """Luo et al.'s (2019) three further rewrites of each test sentence, if their folder is there."""
    folder = _paths("reference")[0].with_name("more_references")
    found = []
    for number in (1, 2, 3) if folder.is_dir() else ():
        path = folder / f"reference{number}{suffix}"
        if not path.is_file():
            raise NotFoundError(f"Found no {path}. Put it there, from references/yelp in github.com/luofuli/DualRL.")
        # One published line has bytes that aren't UTF-8.
        lines = [UNDECODED.sub("", line).strip() for line in InputFile(path, "utf-8").lines(strict=False)]
        found.append(list(filter(None, lines)))
        if len(found[-1]) != count:
            raise UserError(f"{path} has {len(found[-1])} rewrites for {count} sentences. Use it as published.")
    return found


def _has_files(stem: str) -> bool:
    folder = public_datasets.data_dir()
    return folder is not None and all((folder / NAME / f"{stem}.{digit}").is_file() for digit in (0, 1))


def _paths(stem: str) -> list[Path]:
    folder = public_datasets.data_dir()
    if folder is None or not _has_files(stem):
        raise NotFoundError(
            f"Found no {NAME}/{stem}.0 and .1 under {public_datasets.DATA_DIR_VARIABLE} ({folder or 'not set'}). "
            "Put them there, from data/yelp in github.com/lijuncen/Sentiment-and-Style-Transfer."
        )
    return [folder / NAME / f"{stem}.{digit}" for digit in (0, 1)]


def _lines(path: Path) -> list[str]:
    lines = [line.strip() for line in read_lines(path) if line.strip()]
    if not lines:
        raise UserError(f"{path} has no text. Use the file as it was published.")
    return lines
