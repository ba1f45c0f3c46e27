"""Properties of the readers, on generated files."""

import contextlib
import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ipu_t5 import UserError
from ipu_t5.core.seeds import shuffled_indices
from tests.data.tables.conftest import pairs

AWKWARD = "ab \"',;|\t\n{}\\é€\u2028"
cells = st.text(AWKWARD, max_size=8).filter(str.strip)
tables = st.lists(st.tuples(cells, cells), min_size=1, max_size=6)
any_text = st.text(AWKWARD + "\r\0\x85\ufeff01😀")
many = settings(max_examples=80)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@many
@given(
    tables,
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_is_read_back(folder, rows, separator, line_end, encoding, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=line_end, quoting=quoting).writerows([("x", "y"), *rows])
    (folder / "a.csv").write_bytes(text.getvalue().encode(encoding))
    assert pairs(folder / "a.csv", "x", "y", quoting="excel") == rows


@many
@given(st.lists(st.tuples(*[st.text('a ",', min_size=1, max_size=5).filter(lambda text: "a" in text)] * 2), max_size=6))
def test_bare_quotes_never_merge_rows(folder, rows):
    (folder / "a.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in rows))
    assert len(pairs(folder / "a.tsv", 0, 1, header=False, lenient=True)) == len(rows)
    assert pairs(folder / "a.tsv", 0, 1, header=False, quoting="none") == rows


@given(st.lists(st.tuples(any_text, any_text), min_size=1, max_size=4), st.booleans())
def test_any_text_survives_json_and_a_template(folder, rows, escaped):
    lines = (json.dumps({"x": x, "y": y}, ensure_ascii=escaped) for x, y in rows)
    (folder / "a.jsonl").write_bytes("\n".join(lines).encode())
    assert pairs(folder / "a.jsonl", "{x}{{y}}", "y", missing="empty", encoding="utf-8") == [
        (x + "{" + y + "}", y) for x, y in rows
    ]


PIECES = [
    *(mark.encode() for mark in AWKWARD + "[]:1\r\0"),
    b'"x"',
    b"x,y\n",
    b"null",
    b"\xff\xfe",
    b"\x1f\x8b",
    b"\x81",
    b"BZh",
    b"PK\x03\x04",
    b"\x28\xb5\x2f\xfd",
    b"\xfd7zXZ\0",
]


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(PIECES), max_size=14).map(b"".join),
    st.sampled_from(["csv", "tsv", "json", "jsonl", "txt", "xlsx", "parquet", "feather"]),
    st.sampled_from([(), ("x", "y"), (1, 0)]),
)
def test_any_bytes_give_text_or_a_message(folder, content, suffix, columns):
    (folder / f"b.{suffix}").write_bytes(content)
    with contextlib.suppress(UserError):
        assert all(type(a) is type(b) is str for a, b in pairs(folder / f"b.{suffix}", *columns))


@given(st.integers(2, 3000), st.integers(0, 2**40))
def test_a_shuffle_has_each_row_once(count, seed):
    assert sorted(shuffled_indices(np.arange(count), count, seed)) == list(range(count))
