"""The inputs of `predict` and `score`: reading them, and applying the template that the model was trained with."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, Union

from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.core.checks import UNSET, PathLike
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables import Column, ColumnRequest, Options, is_on_disk, read_rows, resolve_source
from ipu_t5.data.tables.sources import files_of, holds_plain_texts
from ipu_t5.data.tables.templates import FilledText, Template

Texts = Union[PathLike, Iterable[Any]]


class Inputs(NamedTuple):
    """A source of texts with the reader's options, to be read once the model's template is known."""

    source: Any
    options: Mapping[str, Any]
    spool: tempfile.TemporaryDirectory | None = None  # Holds a copy of what came from a pipe.

    @classmethod
    def of(cls, source: Texts | Inputs, **options: Any) -> Inputs:
        """Wraps a source. It refuses one that isn't there, before any weights are loaded."""
        if isinstance(source, Inputs):
            return source
        if isinstance(source, str) and not os.path.exists(source) and _is_prose(source):  # noqa: PTH110
            raise NotFoundError(f"There is no file {source!r:.80}. To pass a text itself, put it in a list.")
        if not isinstance(source, (os.PathLike, Iterable)):
            raise UserError(f"Expected a file or a list of texts, not {source!r:.80}.")
        if Options.from_keywords(**options).missing == "skip":
            skip, keep = setting("missing", "skip"), setting("missing", "empty")
            raise UserError(f"{skip} would put the outputs out of line with the rows. Use {keep}.")
        found = resolve_source(source, lists_name_files=False)
        if is_on_disk(found):
            files_of(found)
        if isinstance(found, Path) and found.is_fifo():  # Choosing a template reads it more than once.
            spool = tempfile.TemporaryDirectory()
            copy = Path(spool.name, found.name)
            with found.open("rb") as pipe, copy.open("wb") as file:
                shutil.copyfileobj(pipe, file)
            return cls(copy, options, spool)
        return cls(found, options)

    def request(self, inputs: Column | None, quiet: bool = True) -> ColumnRequest:
        """What the readers are asked for, to fill this column or template."""
        column = None if inputs is None else Template(inputs, "inputs").cells_only()
        return ColumnRequest({"inputs": column}, Options(**self.options), keep_blank_rows=True, quiet=quiet)

    def read(self, inputs: Column | None) -> Iterator[str]:
        """A text for each line or row, by this column or template."""
        if inputs is None and isinstance(self.source, list) and not is_on_disk(self.source):
            for index, text in enumerate(self.source):
                if not isinstance(text, (str, Mapping)):
                    raise UserError(f"Item {index} is {text!r:.80}, which isn't text. Pass only strings.")
        template = None if inputs is None else Template(inputs, "inputs")
        texts = (text for (text,) in read_rows(self.source, self.request(inputs, quiet=False), "The input"))
        if template is None and isinstance(self.source, list) and self.holds_plain_texts():
            return (given if isinstance(given, FilledText) else text for text, given in zip(texts, self.source))
        if template is None or template.is_column:
            return texts
        rows = map(template.split_cells, texts)
        return (template.fill(cells) if any(map(str.strip, cells)) else "" for cells in rows)

    def for_model(self, config: InferenceConfig, inputs: Column | None = UNSET) -> list[str]:
        """The texts in the form that the model was trained on, unless `inputs` is another template, or None."""
        return list(self.each_for_model(config, inputs))

    def each_for_model(self, config: InferenceConfig, inputs: Column | None = UNSET) -> Iterator[str]:
        """As `for_model`, one at a time."""
        if inputs is None:
            return self.read(None)
        if inputs is not UNSET and not Template(inputs, "inputs").is_column:
            return self._in_another_template(inputs)
        column = self.column_for(config, inputs)
        templates = _Templates(config)
        texts = enumerate(self.read(column), start=1)
        return (templates.apply(text, number, was_filled_here=column is not None) for number, text in texts)

    def column_for(self, config: InferenceConfig, inputs: Column | None = UNSET) -> Column | None:
        """The column or template that a file is read by."""
        return self._matching_template(config.templates) if inputs is UNSET else inputs

    def _in_another_template(self, inputs: Column) -> Iterator[str]:
        """The texts in a template that the caller gave.

        A text in a list fills a lone field, whatever its name. A text file may yet be a table that has the name.
        """
        template = Template(inputs, "inputs")
        if template.names_one_column and not is_on_disk(self.source) and self.holds_plain_texts():
            return (template.fill([text] * len(template.fields)) if text else "" for text in self.read(None))
        return self.read(inputs)

    def _matching_template(self, templates: Sequence[Column | None]) -> Column | None:
        """The one of a model's templates that this table can fill, or None to read the table's obvious column."""
        if self.holds_plain_texts():
            return None
        parsed = {column: Template(column, "inputs") for column in templates if column is not None}
        # A lone position may mean another column in another file.
        named = [column for column, each in parsed.items() if each.names_one_column or not each.has_one_field]
        fields = {column: set(parsed[column].fields) for column in named if self._has_columns(column)}
        if not fields:  # Reading by a lone template names the column that is missing.
            return named[0] if len(named) == 1 and not self._has_columns(None) else None
        widest = [column for column, names in fields.items() if not any(names < other for other in fields.values())]
        if len(widest) == 1:
            return widest[0]
        if len(shared := set().union(*fields.values())) == 1:  # Each text then has to say which it is for.
            return shared.pop()
        raise UserError(f"These rows could fill any of the model's templates {widest}. Choose one, as inputs.")

    def _has_columns(self, column: Column | None) -> bool:
        request = ColumnRequest({"inputs": column}, Options(**{**self.options, "missing": "empty"}), True, quiet=True)
        with contextlib.suppress(UserError):
            return next(read_rows(self.source, request, "The input"), None) is not None
        return False

    def holds_plain_texts(self) -> bool:
        """Whether it has a text on each line or in each item, and no columns."""
        return holds_plain_texts(self.source, Options(**self.options))


class _Templates:
    """A model's templates, for texts that came without one."""

    def __init__(self, config: InferenceConfig):
        current = [Template("{0}" if each is None else each, "inputs") for each in config.templates or [None]]
        self._current = list({tuple(each.literals): each for each in current}.values())
        known = [*self._current, *(Template(each, "inputs") for each in config.earlier_templates)]
        self._with_words = [each for each in known if "".join(each.literals)]

    def apply(self, text: str, number: int, was_filled_here: bool) -> str:
        """The text in the model's template, unless it fits one already. `number` is its place, for the error."""
        if isinstance(text, FilledText):
            if was_filled_here and text.template.has_one_field:  # The cell may have held the template already.
                return self._fitted(text.cells[0]) or text
            return text
        if not text.strip():
            return text
        if fitted := self._fitted(text):
            return fitted
        if any(not "".join(template.literals) for template in self._current):  # It was trained on bare texts too.
            return text
        (template, *others) = self._current
        if others or not template.has_one_field:
            forms = " or ".join(map(repr, self._current))
            raise UserError(
                f"This model was trained on inputs of the form {forms}, and text {number} "
                f"({text!r:.60}) isn't. Write it so, give rows with those columns, or choose with inputs: a template, "
                "or '{0}' for the text as it is."
            )
        return template.fill([text] * len(template.fields))

    def _fitted(self, text: str) -> FilledText | None:
        return next(filter(None, (template.fitted(text) for template in self._with_words)), None)


def read_texts(source: Texts, inputs: Column | None = None, **options: Any) -> list[str]:
    """Returns a text for each line or row, and "" for a blank one, so that outputs stay aligned with them.

    Args:
        source: A list of texts, a file with one to a line, or any source that `add_task` takes.
        inputs: A column's name, its position from 0, or a template. A plain text or line is "{0}".
        **options: The reader's options, such as `encoding`, as for `add_task`.
    """
    return list(Inputs.of(source, **options).read(inputs))


def is_one_input(texts: object) -> bool:
    """Whether `texts` is a lone text or row, and not a collection of them. A dict of lists holds columns."""
    if isinstance(texts, Mapping):
        return any(isinstance(cell, str) or not isinstance(cell, Iterable) for cell in texts.values())
    return isinstance(texts, str)


def _is_prose(text: str) -> bool:
    """Whether a string looks like a text to predict from, and not like a file's name or a pattern."""
    return len(text.split()) != 1 and "*" not in text


def paired_texts(inputs: list[str], targets: list[str]) -> tuple[list[str], list[str]]:
    """Returns inputs and targets of equal number, for `score`.

    With k times more targets than inputs, each input serves k targets in a row. A lone target serves all.
    """
    if len(targets) == 1:
        targets = targets * len(inputs)
    if len(targets) == len(inputs):
        return inputs, targets
    if not inputs or not targets or len(targets) % len(inputs):
        raise UserError(
            f"Can't pair {len(inputs)} inputs with {len(targets)} targets. "
            "Give one target, or the same number of targets for each input."
        )
    return [text for text in inputs for _ in range(len(targets) // len(inputs))], targets
