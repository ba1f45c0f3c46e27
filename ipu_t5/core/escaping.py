"""Escaping users' text, so that it stays text in a terminal, in a file's name and in a spreadsheet."""

from __future__ import annotations

import re

# Control characters but tab and newline, and those that reverse the direction of what follows.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_NOT_IN_FILE_NAMES = re.compile(r"[/\\\x00-\x1f\x7f]")
_FORMULA = re.compile(r"\s*[=+\-@]")


def printable(text: str) -> str:
    r"""The text, with each character that a terminal would obey written as Python does, such as `\x1b`."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def file_name(name: str) -> str:
    """A Task's or a split's name as a part of one file's name. Separators are percent-encoded."""
    return _NOT_IN_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", name)


def spreadsheet_cell(text: str) -> str:
    """The text, after an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text
