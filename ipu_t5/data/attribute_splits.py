"""The splits of an attribute Task: a user's unpaired texts by attribute, and their references."""

from __future__ import annotations

import contextlib
import copy
import numbers
import os
import re
from typing import Any, Dict, Hashable, List, Mapping, Protocol, Sequence, Tuple

from ipu_t5.core.errors import UserError
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.data.tables import Column, ColumnRequest, Options, Row, RowCache, Source, is_on_disk, resolve_source
from ipu_t5.data.tables.columns import NoSuchColumnError
from ipu_t5.data.tables.templates import is_column_index

Texts = Dict[Attribute, List[str]]
Direction = Tuple[Attribute, Attribute]
References = Dict[Direction, Sequence[Tuple[str, ...]]]  # Any rewrites of each text of the first attribute.
Pairs = Dict[Direction, List[Tuple[str, str]]]  # Texts of the first attribute, each with a rewrite.

_FILE_NAME = re.compile(r"\.(txt|[ct]sv|jsonl?|parquet|xlsx|gz)$", re.IGNORECASE)
_MAX_FILES_CHECKED = 100
_FEW_ATTRIBUTES = 5
MAX_ATTRIBUTES = 256  # Each takes a megabyte of every checkpoint, and `eval` rewrites each text toward all of them.


class AttributeSplits(Protocol):
    """The splits of an attribute Task: each one's texts by attribute, any references, and any pairs to train on."""

    @property
    def names(self) -> Sequence[str]: ...

    def texts(self, split: str) -> Texts: ...

    def references(self, split: str) -> References: ...

    def pairs(self) -> Pairs: ...


class UserAttributeSplits:
    """The files and lists that were given to `add_attribute_task`, read when first needed.

    Attributes:
        arguments: The arguments that would make them again, or None if a source is in memory.
    """

    def __init__(
        self,
        task_name: str,
        splits: Mapping[str, Any],
        columns: Mapping[str, Column | None],
        references: Mapping[str, Mapping[Attribute | Direction, Source]],
        pairs: Mapping[Direction, Source],
        options: Options,
    ):
        self._name = task_name
        self._options = options
        self._lenient = False
        self._columns = columns
        self._tables = {str(split) for split, source in splits.items() if _is_table(source, columns["attribute"])}
        if columns["attribute"] is not None and not self._tables:
            raise UserError(
                f"attribute={columns['attribute']!r} names a table's column, and no split of {task_name!r} has it. "
                "With a source for each attribute, leave it out."
            )
        self._sources = {
            str(split): resolve_source(source) if str(split) in self._tables else _resolve_by_attribute(source)
            for split, source in splits.items()
        }
        self.names = list(self._sources)
        if not isinstance(references, Mapping) or not all(
            split in self.names and isinstance(own, Mapping) for split, own in references.items()
        ):
            raise UserError(f"references must be {{split: {{(from, to): source}}}}, with splits from {self.names}.")
        self._references = {split: _resolve_each(own) for split, own in references.items()}
        if not isinstance(pairs, Mapping) or not all(
            isinstance(key, tuple) and len(set(map(str, key))) == len(key) == 2 for key in pairs
        ):
            raise UserError("pairs must be {(from, to): source}, with two different attributes in each key.")
        if pairs and "train" not in self.names:
            raise UserError(f"pairs are trained on, and {task_name!r} has no 'train' split. Give it one.")
        self._pairs = {direction: resolve_source(source) for direction, source in pairs.items()}
        self._caches: dict[Hashable, RowCache] = {}
        if "train" in self._sources.keys() - self._tables:
            _check_attribute_count(list(self._sources["train"]), self._subject("train"))
        given: dict[str, Any] = {"splits": self._sources}
        if references:
            given["references"] = self._references
        if pairs:
            given["pairs"] = self._pairs
        named = {key: value for key, value in columns.items() if value is not None}
        self.arguments = {**given, **named, **options.given()} if is_on_disk(given) else None

    def with_leniency(self, lenient: bool) -> UserAttributeSplits:
        """These splits, read as `ColumnRequest`'s argument `lenient` says."""
        changed = copy.copy(self)
        changed._lenient = lenient
        return changed

    def texts(self, split: str) -> Texts:
        source = self._sources[split]
        subject = self._subject(split)
        if split in self._tables:
            return self._texts_of_table(split)
        found = {
            name: self._column((split, name), own, "text", f"{name!r} in {subject}") for name, own in source.items()
        }
        for name, texts in found.items():
            if not texts:
                raise UserError(f"The attribute {name!r} has no texts in {subject}. Give it some, or leave it out.")
        return found

    def references(self, split: str) -> References:
        if split not in self._references:
            return {}
        texts = self.texts(split)
        subject = self._subject(split)
        found: References = {}
        known = list({**(self.texts("train") if "train" in self.names else {}), **texts})
        by_text = {str(name): name for name in known}
        for key, source in self._references[split].items():
            ends = key if isinstance(key, tuple) else (key, *(name for name in known if str(name) != str(key)))
            direction = tuple(by_text.get(str(end)) for end in ends)
            if len(direction) != 2 or direction[0] not in texts or direction[1] is None:
                raise UserError(f"The references of {subject} have the key {key!r}. Use (from, to), both from {known}.")
            lines = self._lines((split, key, None), source, "reference", f"The references {key!r} of {subject}")
            found[direction[0], direction[1]] = self._align_references(split, direction[0], texts[direction[0]], lines)
        return found

    def pairs(self) -> Pairs:
        found: Pairs = {}
        by_text = {str(name): name for name in (self.texts("train") if self._pairs else ())}
        for key, source in self._pairs.items():
            subject = f"the pairs {key!r} of {self._name!r}"
            origin, target = map(str, key)
            if not by_text.keys() >= {origin, target}:
                raise UserError(f"The attributes of {subject} must both be from {list(by_text.values())}.")
            rows = self._pair_rows(origin, target, source, subject)
            pairs = [(text, each) for text, given in rows for each in ([given] if isinstance(given, str) else given)]
            if not pairs or not all(text.strip() for pair in pairs for text in pair):
                raise UserError(f"Give {subject} at least one row, and every row both a text and its rewrite.")
            found.setdefault((by_text[origin], by_text[target]), []).extend(pairs)
        return found

    def _pair_rows(self, origin: str, target: str, source: Source, subject: str) -> Sequence[Row]:
        """The columns that have the attributes' names, in either order, or else the obvious two."""
        if not any(map(is_column_index, (origin, target))):
            with contextlib.suppress(NoSuchColumnError):
                return self._rows(("named", origin, target), source, {"inputs": origin, "targets": target}, subject)
        try:
            return self._rows(("pairs", origin, target), source, {"inputs": None, "targets": None}, subject)
        except UserError as error:
            raise UserError(
                f"{error} Options apply to all of a Task's sources, so for pairs it is best to give the file a header "
                "that names two columns inputs and targets."
            ) from None

    def _align_references(
        self, split: str, name: Attribute, texts: Sequence[str], rewrites: Sequence[str]
    ) -> list[tuple[str, ...]]:
        """Pairs references with texts, line by line, or else text by text. A blank reference stands for none."""
        subject = self._subject(split)
        lines = (
            [] if split in self._tables else self._lines((split, name, 0), self._sources[split][name], "text", subject)
        )
        if len(rewrites) == len(lines):
            rewrites = [rewrite for line, rewrite in zip(lines, rewrites) if line.strip()]
        if len(rewrites) != len(texts):
            raise UserError(
                f"{name!r} has {len(texts):,} texts in {subject}, and {len(rewrites):,} references. "
                "Give one for each text, in the same order."
            )
        return [(rewrite,) if rewrite.strip() else () for rewrite in rewrites]

    def _texts_of_table(self, split: str) -> Texts:
        subject = self._subject(split)
        found: Texts = {}
        columns = {role: self._columns[role] for role in ("text", "attribute")}
        for text, name in self._rows(split, self._sources[split], columns, subject):
            if text.strip() and not name.strip():
                raise UserError(f"In {subject}, {text!r:.60} has no attribute. Give it one, or set missing='skip'.")
            if text.strip():
                found.setdefault(name.strip(), []).append(text)
        if len(found) > max(_FEW_ATTRIBUTES, sum(map(len, found.values())) / 2):
            raise UserError(
                f"In {subject}, most rows have an attribute of their own, such as {next(iter(found))!r:.60}. "
                "Choose the right columns with text= and attribute=."
            )
        if split == "train":
            _check_attribute_count(list(found), subject)
        return dict(sorted(found.items()))

    def _column(self, key: Hashable, source: Source, role: str, subject: str, keep_blanks: bool = False) -> list[str]:
        is_plain = isinstance(source, list) and not is_on_disk(source) and all(isinstance(row, str) for row in source)
        rows = self._rows(key, source, {role: None if is_plain else self._columns[role]}, subject, keep_blanks)
        return [text for (text,) in rows if keep_blanks or text.strip()]

    def _lines(self, key: Hashable, source: Source, role: str, subject: str) -> list[str]:
        """A source's lines, with the blank ones in their places, up to the last that has text."""
        lines = self._column(key, source, role, subject, keep_blanks=True)
        while lines and not lines[-1].strip():
            lines.pop()
        return lines

    def _rows(
        self,
        key: Hashable,
        source: Source,
        columns: Mapping[str, Column | None],
        subject: str,
        keep_blanks: bool = False,
    ) -> Sequence[Row]:
        key = key, self._lenient
        if key not in self._caches:
            request = ColumnRequest(columns, self._options, keep_blanks, lenient=self._lenient)
            self._caches[key] = RowCache(source, request, subject[0].upper() + subject[1:])
        return self._caches[key].read().rows

    def _subject(self, split: str) -> str:
        return f"the {split!r} split of {self._name!r}"


def _is_table(source: Source, column: Column | None) -> bool:
    """Whether a split is one table. A dict may be a table's columns, or a source for each attribute."""
    if not isinstance(source, Mapping):
        return True
    if column is None:
        return {"text", "attribute"} <= source.keys()
    return isinstance(column, str) and column in source


def _resolve_by_attribute(source: Mapping[Any, Any]) -> dict[Any, Any]:
    for name in source:
        if isinstance(name, bool) or not isinstance(name, (str, numbers.Integral)) or not str(name).strip():
            raise UserError(f"{name!r} can't name an attribute. Use a word or a whole number.")
    if len({str(name).strip() for name in source}) < len(source):
        raise UserError(f"Two of the attributes {list(source)} are written alike. Rename one.")
    are_numbers = not any(isinstance(name, str) for name in source)
    return _resolve_each({int(name) if are_numbers else str(name).strip(): own for name, own in source.items()})


def _resolve_each(sources: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: resolve_source(source, lists_name_files=_are_files(source)) for key, source in sources.items()}


def _are_files(source: Source) -> bool:
    """Whether a list of strings names files, and isn't texts. A mistyped name is then refused, and not trained on."""
    if not isinstance(source, (list, tuple)) or not source or not all(isinstance(item, str) for item in source):
        return False
    # Unlike pathlib, os.path doesn't fail on a text that is too long for a name.
    return all(map(_FILE_NAME.search, source)) or any(map(os.path.isfile, source[:_MAX_FILES_CHECKED]))


def _check_attribute_count(names: Sequence[Attribute], subject: str) -> None:
    if len(names) < 2:
        has = f"only the attribute {names[0]!r}" if names else "no texts"
        raise UserError(f"There is nothing to transfer between: {subject} has {has}. Give it two attributes or more.")
    if len(names) > MAX_ATTRIBUTES:
        raise UserError(
            f"There are {len(names):,} attributes in {subject}, such as {names[0]!r:.60}, and the limit is "
            f"{MAX_ATTRIBUTES}. Choose another column as the attribute, or merge the rare ones."
        )
