"""Predicting a file of any size, a chunk at a time: lines for lines, or its table with the predictions added."""

from __future__ import annotations

import json
import tempfile
import time
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator, Mapping, Sequence

from ipu_t5.core.checks import UNSET
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import MAX_LENGTH
from ipu_t5.core.logging import is_interactive, log, progress_bar
from ipu_t5.core.seeds import derive_seed
from ipu_t5.core.setting_names import setting
from ipu_t5.data.tables import Column
from ipu_t5.data.tables.sources import files_of
from ipu_t5.data.tables.templates import Template
from ipu_t5.data.tables.whole_tables import NewColumns, WholeTable, open_whole_table
from ipu_t5.data.texts import chunks
from ipu_t5.decoding.options import DEFAULT_OPTIONS, chosen_options
from ipu_t5.inference.inputs import Inputs
from ipu_t5.inference.prediction import as_lines, needs_json_lines
from ipu_t5.inference.text_model import TextModel

PREDICTION, CONFIDENCE = "prediction", "confidence"

_CHUNK_ROWS = 4096  # Enough that the batch is seldom short of rows, which it is at each chunk's end.
_SECONDS_BETWEEN_REPORTS = 30  # In a log, which gets no progress bar.


@dataclass
class FilePrediction:
    """One model's predictions for one source. Making it reads the source through, so a bad row costs no decoding.

    Attributes:
        inputs: The column or template, as for `TextModel.predict`.
        arguments: That method's other arguments, but for `seed`.
        count: The number of texts.
    """

    model: TextModel
    source: Inputs
    inputs: Column | None = UNSET
    arguments: Mapping[str, Any] = field(default_factory=dict)
    count: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.model.predict([], **self.arguments)
        runner = self.model.runner
        for texts in chunks(self._texts(), _CHUNK_ROWS):
            self.count += len(texts)
            if runner.auditor.policy.strict:
                runner.tokenize("the texts to predict from", texts)
            elif not runner.config.sequence_length:  # A character has at most 4 bytes, and so about as many tokens.
                runner.tokenize("the longest texts", [text for text in texts if 4 * len(text) >= MAX_LENGTH])

    def lines(self, json_lines: bool | None) -> Iterator[str]:
        """A line for each text. With None, all are JSON if any has a line break or a tab, so they wait on disk."""
        outputs = (predictions for _, predictions in self._predicted_chunks())
        if json_lines is not None:
            yield from (line for predictions in outputs for line in as_lines(predictions, json_lines))
            return
        json_lines = False
        with tempfile.TemporaryFile("w+", encoding="ascii") as spool:
            for predictions in outputs:
                json_lines = json_lines or needs_json_lines(predictions)
                spool.write(f"{json.dumps(predictions)}\n")
            spool.seek(0)
            yield from (line for chunk in spool for line in as_lines(json.loads(chunk), json_lines))

    def is_table(self) -> bool:
        """Whether the source is read as columns. A file's name may leave that to the template."""
        column = self.source.column_for(self.model.runner.config, self.inputs)
        fields = [] if column is None else Template(column, "inputs").fields
        is_lines = self.source.options.get("format") == "lines" or {*map(str, fields)} <= {"0"}
        return not (is_lines and self.source.holds_plain_texts())

    def table(self) -> WholeTable:
        """The source's table."""
        path, *others = files_of(self.source.source)
        if others:
            raise UserError(f"{self.source.source} is {1 + len(others)} files, and a copy is of one. Name it alone.")
        return open_whole_table(
            path, self.source.request(self.source.column_for(self.model.runner.config, self.inputs))
        )

    def new_columns(self, table: WholeTable, name: str = PREDICTION) -> NewColumns:
        """The predictions under `name`, and for a model with labels, the probability of each."""
        labels = self._labels()
        confidence = [CONFIDENCE if name == PREDICTION else f"{name}_{CONFIDENCE}"] if labels else []
        if labels:
            self.model.classify([], labels)  # Refuses labels that it can't tell apart.
        for each in (name, *confidence):
            if each in table.columns:
                raise UserError(
                    f"The table already has a column {each!r}. Choose another name with {setting('output_column')}."
                )

        def values() -> Iterator[Sequence[Any]]:
            for texts, predictions in self._predicted_chunks():
                yield from zip(predictions, *([self._confidences(texts, predictions, labels)] if labels else []))

        rows = ((number, row) for row, number in zip(values(), table.row_numbers()) if number is not None)
        return NewColumns([name, *confidence], confidence, rows)

    def _labels(self) -> Sequence[str]:
        """The call's `choices`, or else the model's labels."""
        options = {name: value for name, value in self.arguments.items() if name in DEFAULT_OPTIONS}
        search = self.model.runner.search_config(chosen_options(self.arguments.get("decoding"), options))
        if self.model.rewriter or search.constraint not in (None, "choices"):
            return ()
        return list(dict.fromkeys(search.choices or self.model.runner.config.labels))

    def _confidences(self, texts: list[str], predictions: list[str], labels: Sequence[str]) -> Iterable[float | None]:
        """Each prediction's probability among the labels: 0 if it is none of them, and None for a blank text."""
        vocabulary = self.model.runner.vocabulary
        label_of = {vocabulary.decode(vocabulary.encode(label)): label for label in labels}
        found = iter(self.model.classify([text for text in texts if text.strip()], labels, inputs=None))
        for text, prediction in zip(texts, predictions):
            yield round(next(found).get(label_of.get(prediction, prediction), 0.0), 6) if text.strip() else None

    def _texts(self) -> Iterator[str]:
        return self.source.each_for_model(self.model.runner.config, self.inputs)

    def _predicted_chunks(self) -> Iterator[tuple[list[str], list[str]]]:
        done, reported = 0, time.monotonic()
        with progress_bar(total=self.count, desc="Predicting", unit=" rows", delay=2) as bar:
            for index, texts in enumerate(chunks(self._texts(), _CHUNK_ROWS)):
                seed = derive_seed(self.model.seed, "chunk", index) if index else self.model.seed
                yield texts, self.model.predict(texts, inputs=None, seed=seed, **self.arguments)
                done += len(texts)
                bar.update(len(texts))
                if time.monotonic() - reported >= _SECONDS_BETWEEN_REPORTS and not is_interactive():
                    log.info(f"Predicted {done:,} of {self.count:,} rows.")
                    reported = time.monotonic()
        self.model.runner.auditor.report_totals()
