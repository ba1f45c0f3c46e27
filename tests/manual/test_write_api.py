"""The API reference can't be written while a public name or argument is unexplained."""

import runpy

import pytest

import ipu_t5
from tests.conftest import ROOT


def no_docstring(text: str) -> None:
    pass


def one_argument_unexplained(text: str, first: int, last: int) -> None:
    """Cuts `text`.

    Args:
        first: The first character to keep.
    """


@pytest.mark.parametrize(
    ("function", "complaint"),
    [(no_docstring, "read_texts has no docstring."), (one_argument_unexplained, "read_texts doesn't explain last.")],
)
def test_it_names_what_is_missing(function, complaint, monkeypatch):
    page = runpy.run_path(str(ROOT / "docs" / "write_api.py"))["page"]
    monkeypatch.setattr(ipu_t5, "read_texts", function)
    with pytest.raises(SystemExit) as failure:
        page()
    assert complaint in str(failure.value).splitlines()
