"""Lines of text in files, read and written the same way under every locale."""

from __future__ import annotations

import csv
import json
import re
from pathlib import Path
from typing import Any, Iterable

from ipu_t5.core.atomic_files import output_file
from ipu_t5.core.checks import PathLike, local_path
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean
from ipu_t5.core.escaping import printable, spreadsheet_cell
from ipu_t5.core.input_files import InputFile
from ipu_t5.core.logging import log

_ANY_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def read_lines(file: PathLike) -> list[str]:
    """A file's lines, which end at LF, CRLF or CR. The final line needs no line end."""
    path = local_path(file)
    if not path.exists() or path.is_dir():
        hint = did_you_mean(path.name, (entry.name for entry in path.parent.glob("*") if entry.is_file()))
        raise NotFoundError(f"There is no file {path}.{hint or ' Check the path.'}")
    return [line.rstrip("\n") for line in InputFile(path).lines() if line]


def one_line(text: str) -> str:
    """The text, with a space for each line break of any kind."""
    return _ANY_BREAK.sub(" ", text)


def json_line(value: Any) -> str:
    """The value as one line of JSON. Unicode's line breaks are escaped too, since some readers split at those."""
    return _ANY_BREAK.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def write_lines(path: Path, values: Iterable[Any], final_newline: bool = True) -> None:
    """Writes `str(value)` for each, with inner line breaks as spaces, so that line n is always value n.

    If that changes any, `<path>.jsonl` has them all as they were.
    """
    texts = list(map(str, values))
    lines = list(map(one_line, texts))
    exact = Path(f"{path}.jsonl")
    text = "".join(f"{line}\n" for line in lines)
    if not final_newline and lines and lines[-1]:  # An empty last line would vanish without its newline.
        text = text[:-1]
    with output_file(path) as temporary:
        temporary.write_bytes(text.encode())
    if exact.exists() and not _holds_json_strings(exact):
        if lines != texts:
            log.warning(f"{path} has spaces for line breaks. {exact} would keep them, but it is another file of yours.")
    elif lines != texts or exact.exists():  # An earlier one mustn't go stale.
        with output_file(exact) as temporary:
            temporary.write_bytes("".join(f"{json_line(each)}\n" for each in texts).encode())


def _holds_json_strings(path: Path) -> bool:
    with path.open("rb") as file:
        return all(line.startswith(b'"') for line in file)


def write_table(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Writes a TSV file for people to open in a spreadsheet, where each text stays in its cell, and stays text."""

    def cell(value: Any) -> Any:
        if isinstance(value, str):
            return spreadsheet_cell(printable(one_line(value).replace("\t", " ")))
        return f"{value:g}" if isinstance(value, float) else value

    with output_file(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows(map(cell, row) for row in rows)


def read_tab_separated(file: PathLike, fields: int | None = None) -> list[list[str]]:
    """A TSV file's rows, in which a quote is ordinary text. Each must have `fields`, by default the first row's."""
    rows = []
    for number, line in enumerate(read_lines(file), start=1):
        if not line.strip():
            continue
        cells = line.split("\t")
        fields = fields or len(cells)
        if len(cells) != fields:
            raise UserError(
                f"{file}, line {number}: expected {fields} tab-separated fields, found {len(cells)}. "
                "Put one tab between fields, and no tab or line break inside one."
            )
        rows.append(cells)
    return rows
