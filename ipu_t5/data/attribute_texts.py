"""`add_attribute_task`: unpaired texts, each with an attribute, from a user's own files or lists."""

from __future__ import annotations

import numbers
from pathlib import Path
from typing import Any, Dict, List, Mapping, Protocol, Sequence, Tuple

from ipu_t5.data.grouping import Attribute
from ipu_t5.data.tables import Column, Options, Request, Source, Store, is_on_disk, settled
from ipu_t5.errors import UserError

Texts = Dict[Attribute, List[str]]
Direction = Tuple[Attribute, Attribute]
References = Dict[Direction, List[str]]  # A rewrite for each text of the first attribute.


class AttributeSplits(Protocol):
    @property
    def names(self) -> Sequence[str]: ...

    def texts(self, split: str) -> Texts: ...

    def references(self, split: str) -> References: ...


def add_attribute_task(
    name: str,
    splits: Mapping[str, Mapping[Any, Source] | Source],
    *,
    text: Column | None = None,
    attribute: Column | None = None,
    references: Mapping[str, Mapping[Any, Source]] | None = None,
    **options: Any,
) -> Any:
    """Registers a `seqio.Task` for attribute transfer, replacing any of that name, and returns it.

    Args:
        name: The name to give to `Model.train` and `Model.eval`.
        splits: Each is {attribute: source}, a source being a file with a text on each line, a list of texts, or a
            table. Or it is one table with a column of texts and a column of attributes.
        text: A table's column of texts, by name or position, or a template. It is optional where there are one or two
            columns, or where they are named text and attribute.
        attribute: Its column of attributes. Likewise.
        references: People's rewrites, to compare with, as {split: {(from, to): source}} with one for each text of
            `from`. With two attributes, `from` alone will do.
        **options: As for `add_task`.
    """
    if not isinstance(name, str) or not isinstance(splits, Mapping) or not splits:
        raise UserError(
            "add_attribute_task takes a name and a dict of splits, as in "
            "add_attribute_task('tone', {'train': {'formal': 'formal.txt', 'casual': 'casual.txt'}})."
        )
    own = _UserSplits(name, splits, text, attribute, references or {}, Options.from_keywords(**options))

    from ipu_t5.data.attribute_task import register_attribute_task  # Loads seqio.

    task = register_attribute_task(name, own)
    if own.arguments:
        task.recipe = ("add_attribute_task", {"name": name, **own.arguments})
    return task


class _UserSplits:
    def __init__(
        self,
        task_name: str,
        splits: Mapping[str, Any],
        text: Column | None,
        attribute: Column | None,
        references: Mapping[str, Any],
        options: Options,
    ):
        self._name, self._options, self._text = task_name, options, text
        self._columns = {"text": text, "attribute": attribute}
        self._sources = {str(split): _settled_split(source) for split, source in splits.items()}
        self.names = list(self._sources)
        if not isinstance(references, Mapping) or not all(
            split in self.names and isinstance(own, Mapping) for split, own in references.items()
        ):
            raise UserError(f"references must be {{split: {{(from, to): source}}}}, with splits from {self.names}.")
        self._references = {split: _settled_each(own) for split, own in references.items()}
        self._stores: dict[Any, Store] = {}
        for split, source in self._sources.items():
            if isinstance(source, dict) and split == "train":
                _check_several(list(source), self._subject(split))
        given = {"splits": self._sources, **({"references": self._references} if references else {})}
        named = {key: value for key, value in (("text", text), ("attribute", attribute)) if value is not None}
        self.arguments = {**given, **named, **options.given()} if is_on_disk(given) else None

    def texts(self, split: str) -> Texts:
        source, subject = self._sources[split], self._subject(split)
        if not isinstance(source, dict):
            return self._texts_of_table(split)
        found = {name: self._column((split, name), own, f"{name!r} in {subject}") for name, own in source.items()}
        for name, texts in found.items():
            if not texts:
                raise UserError(f"The attribute {name!r} has no texts in {subject}. Give it some, or leave it out.")
        return found

    def references(self, split: str) -> References:
        texts, subject, found = self.texts(split), self._subject(split), {}
        known = list({**(self.texts("train") if "train" in self.names else {}), **texts})
        by_text = {str(name): name for name in known}
        for key, source in self._references.get(split, {}).items():
            ends = key if isinstance(key, tuple) else (key, *(name for name in known if str(name) != str(key)))
            direction = tuple(by_text.get(str(end)) for end in ends)
            if len(direction) != 2 or direction[0] not in texts or direction[1] is None:
                raise UserError(f"The references of {subject} have the key {key!r}. Use (from, to), both from {known}.")
            rewrites = self._column((split, "references", key), source, f"The references {key!r} of {subject}")
            if len(rewrites) != len(texts[direction[0]]):
                raise UserError(
                    f"{direction[0]!r} has {len(texts[direction[0]]):,} texts in {subject}, and {len(rewrites):,} "
                    "references. Give one for each text, in the same order."
                )
            found[direction[0], direction[1]] = rewrites
        return found

    def _texts_of_table(self, split: str) -> Texts:
        subject = self._subject(split)
        found: Texts = {}
        for text, name in self._rows(split, self._sources[split], self._columns, subject):
            if text.strip() and not name.strip():
                raise UserError(f"In {subject}, {text!r:.60} has no attribute. Give it one, or set missing='skip'.")
            if text.strip():
                found.setdefault(name.strip(), []).append(text)
        if split == "train":
            _check_several(list(found), subject)
        return dict(sorted(found.items()))

    def _column(self, key: Any, source: Any, subject: str) -> list[str]:
        is_plain = isinstance(source, list) and not is_on_disk(source) and all(isinstance(row, str) for row in source)
        rows = self._rows(key, source, {"text": None if is_plain else self._text}, subject)
        return [text for (text,) in rows if text.strip()]

    def _rows(self, key: Any, source: Any, columns: Mapping[str, Column | None], subject: str) -> Sequence[Any]:
        if key not in self._stores:
            self._stores[key] = Store(source, Request(columns, self._options), subject[0].upper() + subject[1:])
        return self._stores[key].rows()

    def _subject(self, split: str) -> str:
        return f"the {split!r} split of {self._name!r}"


def _settled_split(source: Any) -> Any:
    if not isinstance(source, Mapping):
        return settled(source)
    for name in source:
        if isinstance(name, bool) or not isinstance(name, (str, numbers.Integral)) or not str(name).strip():
            raise UserError(f"{name!r} can't name an attribute. Use a word or a whole number.")
    if len({str(name).strip() for name in source}) < len(source):
        raise UserError(f"Two of the attributes {list(source)} are written alike. Rename one.")
    are_numbers = not any(isinstance(name, str) for name in source)
    return _settled_each({int(name) if are_numbers else str(name).strip(): own for name, own in source.items()})


def _settled_each(sources: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: settled(source, lists_name_files=_are_files(source)) for key, source in sources.items()}


def _are_files(source: Any) -> bool:
    """A list of strings is texts, unless each names a file that is there."""
    try:
        return isinstance(source, (list, tuple)) and bool(source) and all(Path(item).is_file() for item in source)
    except (OSError, TypeError, ValueError):
        return False


def _check_several(names: Sequence[Attribute], subject: str) -> None:
    if len(names) < 2:
        has = f"only the attribute {names[0]!r}" if names else "no texts"
        raise UserError(f"There is nothing to transfer between: {subject} has {has}. Give it two attributes or more.")
