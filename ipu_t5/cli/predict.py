"""`ipu-t5 predict --model`: any model that `load` takes, on a file or standard input, to a file or standard output."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Iterator, Mapping

from ipu_t5.cli.arguments import Flags
from ipu_t5.config import gin_internals
from ipu_t5.config.gin_files import gin_errors
from ipu_t5.config.registry import bindings_of
from ipu_t5.core.atomic_files import is_stream, output_file
from ipu_t5.core.checks import UNSET, check_not_input, check_seed, check_writable_file, local_path
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import feature_lengths
from ipu_t5.core.logging import log
from ipu_t5.core.processes import is_first_process
from ipu_t5.core.setting_names import setting
from ipu_t5.data.checks.text_policy import Auditor, TextPolicy
from ipu_t5.data.tables.sources import files_of, format_of_name
from ipu_t5.data.tables.whole_tables import TEXT_FORMATS, WRITTEN_FORMATS
from ipu_t5.decoding.options import DEFAULT_OPTIONS, given_options
from ipu_t5.inference.file_prediction import PREDICTION, FilePrediction
from ipu_t5.inference.inputs import Inputs
from ipu_t5.inference.prediction import as_lines
from ipu_t5.inference.text_model import TextModel
from ipu_t5.pretrained import load

_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".xlsm", ".ods")


def predict_lines(flags: Flags) -> Iterator[str]:
    """Runs the command, and yields what it prints."""
    for name in flags["Model"].keys() & {"model_dir", "model_spec"}:
        raise UserError(f"Give --model or {setting(name)}, not both.")
    arguments = _arguments(flags, "Model.predict")
    input_file, json_lines = arguments.pop("input_file", None), arguments.pop("json_lines", None)
    inputs, step = arguments.pop("inputs", UNSET), arguments.pop("checkpoint_steps", UNSET)
    if step in (None, "all") or isinstance(step, list):
        raise UserError(f"--model takes one checkpoint. Give {setting('checkpoint_steps')} one, or use --model_dir.")
    path = local_path(name) if (name := arguments.pop("output_file", None)) else None
    if path and not is_stream(path):  # Only root may make a file beside /dev/stdout.
        check_writable_file(path)
    kind = format_of_name(path) if path else None
    if path and not _can_write(path, kind):
        raise UserError(f"Can't write {path}. End its name in one of .{', .'.join(WRITTEN_FORMATS)}.")
    if arguments.keys() & {"n_best", "return_scores"}:
        raise UserError("--model gives one text for each input. For n_best or return_scores, use --model_dir.")
    if flags["DecodingDefaults"] or arguments.get("decoding") is None:
        ignoring = DEFAULT_OPTIONS if flags["DecodingDefaults"] else {}
        arguments = {**ignoring, **_arguments(flags, "Decoding"), **given_options(arguments)}

    if input_file in (None, "-") and sys.stdin and sys.stdin.isatty() and not path:
        yield from _answers(load_model(flags, step, arguments.pop("seed", None)), inputs, arguments, json_lines)
        return
    with _standard_input() if input_file in (None, "-") else contextlib.nullcontext(input_file) as file:
        source = Inputs.of(file, **flags["read_texts"])
        if path:
            check_not_input(path, *files_of(source.source))
        job = FilePrediction(load_model(flags, step, arguments.pop("seed", None)), source, inputs, arguments)
        if not job.is_table() and kind in (None, "lines"):
            if flags["FilePrediction"]:
                raise UserError(f"{setting('output_column')} is for a table. Give --format, or leave it out.")
            yield from _write_lines(job.lines(json_lines), path)
        else:
            column = flags["FilePrediction"].get("output_column", PREDICTION)
            yield from _write_table(job, column, path, kind if kind in WRITTEN_FORMATS else None, json_lines)
    if path:
        log.info(f"Wrote {job.count:,} predictions to {path}")


def _can_write(path: Path, kind: str | None) -> bool:
    """Whether the file would be what its name says. Only text is compressed."""
    if kind in (None, "lines", *TEXT_FORMATS):
        return path.suffix.lower() not in _OTHER_SPREADSHEETS
    return kind in WRITTEN_FORMATS and path.suffix.lower() == f".{kind}"


def _arguments(flags: Flags, name: str) -> dict[str, Any]:
    """What the flags give to a configurable, over what gin binds."""
    with gin_errors(f"the arguments of {name}"):
        bound = {key: gin_internals.evaluate(x) for key, x in bindings_of(name).items() if key not in flags[name]}
    return {**bound, **flags[name]}


def load_model(flags: Flags, step: Any, seed: int | None) -> TextModel:
    """The model, with those of `Model`'s settings that bear on prediction."""
    with gin_errors("the settings"):
        used = ("estimator", "revision", "seed", "sequence_length", "text_policy", "vocabulary")
        settings = {key: gin_internals.evaluate(value) for key, value in bindings_of("Model").items() if key in used}
    settings.update(flags["Model"])
    estimator = None if flags["load"].keys() & {"precision", "device"} else settings.get("estimator")
    checkpoint = None if step is UNSET else step
    origin: dict[str, Any] = {name: settings.get(name) for name in ("revision", "vocabulary")}
    model = load(**flags["load"], **origin, checkpoint=checkpoint, estimator=estimator)
    runner = model.runner
    if "sequence_length" in settings:
        lengths = settings["sequence_length"]
        config = runner.config.with_sequence_length(None if lengths is None else feature_lengths(lengths))
        runner = dataclasses.replace(runner, config=config)
    if flags["TextPolicy"] or bindings_of("TextPolicy") or settings.get("text_policy"):
        policy = dataclasses.replace(settings.get("text_policy") or TextPolicy(), **flags["TextPolicy"])
        runner = dataclasses.replace(runner, auditor=Auditor(policy))
    return TextModel(runner, model.rewriter, check_seed(settings.get("seed", model.seed) if seed is None else seed))


def _answers(model: TextModel, inputs: Any, arguments: Mapping[str, Any], json_lines: bool | None) -> Iterator[str]:
    """Answers each line as it is typed."""
    log.info("Type a text on each line. Ctrl-D ends.")
    for line in sys.stdin:
        yield from as_lines(model.predict([line.strip()], inputs=inputs, **arguments), json_lines)


@contextlib.contextmanager
def _standard_input() -> Iterator[Path]:
    """Yields a file with all of standard input, since the readers go through a file several times."""
    if sys.stdin is None:
        raise UserError("There is no standard input. Give --input_file.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stdin")
        with path.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        yield path


def _write_lines(lines: Iterator[str], path: Path | None) -> Iterator[str]:
    if path is None or not is_first_process():  # Only the first process prints.
        yield from lines
        return
    from xopen import xopen

    with output_file(path) as temporary, xopen(temporary, "wt", threads=0, encoding="utf-8", newline="") as file:
        file.writelines(f"{line}\n" for line in lines)


def _write_table(
    job: FilePrediction, column: str, path: Path | None, kind: str | None, json_lines: bool | None
) -> Iterator[str]:
    table = job.table()
    if json_lines and kind not in (None, "jsonl"):
        raise UserError(f"{setting('json_lines')} writes JSON Lines, and {path} is named as {kind}. Leave one out.")
    kind = kind or ("jsonl" if json_lines else table.format if path or table.format in TEXT_FORMATS else "csv")
    new = job.new_columns(table, column)
    table.check_fits(kind)
    if not is_first_process():
        collections.deque(new.rows, maxlen=0)  # It has its share to decode.
    elif path is None:
        yield from table.lines(kind, new)
    else:
        with output_file(path) as temporary:
            table.write(temporary, kind, new)
