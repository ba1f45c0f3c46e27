"""Reading JSON, Parquet, Excel, lists, frames and line-aligned files."""

import datetime
import gzip
import json
import os
import threading
import zipfile

import numpy as np
import openpyxl
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from ipu_t5 import UserError
from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.core import input_files
from ipu_t5.data.tables import ColumnRequest, Options, References, row_cache, table
from ipu_t5.inference.inputs import Inputs, read_texts
from tests.data.tables.conftest import pairs

EXAMPLES = [("Łódź {label}", "007"), ("two\nlines", "NA")]
RECORDS = [{"label": label, "text": text} for text, label in EXAMPLES]
COLUMNS = {name: [record[name] for record in RECORDS] for name in RECORDS[0]}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        "\n\n".join(map(json.dumps, RECORDS)),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        json.dumps(EXAMPLES),
        json.dumps({"version": 1, "data": RECORDS}, indent=2),
        json.dumps(COLUMNS, indent=2),
        pandas.DataFrame(RECORDS).to_json(indent=2),
    ],
)
def test_shapes_of_json(save, name, content):
    assert pairs(save(name, content)) == EXAMPLES


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table", "values"])
@pytest.mark.parametrize("index", [[0, 1], ["first", "second"]])
def test_every_orientation_of_pandas(save, orient, index):
    file = save(
        "a.json" if orient == "values" else "unnamed",
        pandas.DataFrame(EXAMPLES, index, ["text", "label"]).to_json(orient=orient),
    )
    assert pairs(file) == EXAMPLES
    assert orient == "values" or pairs(file, "text", "label") == EXAMPLES


def test_an_orientation_in_doubt_is_settled_by_names(save):
    file = save("a.json", '{"a": {"c": "1", "d": "2"}, "b": {"c": "3", "d": "4"}}')
    with pytest.raises(UserError, match=r"orient='index' and 'columns'.*Set inputs and targets"):
        pairs(file)
    assert pairs(file, "a", "b") == [("1", "3"), ("2", "4")] and pairs(file, "c", "d") == [("1", "2"), ("3", "4")]
    assert pairs(file, "a.c", "b.d") == [("1", "4")]


def test_several_bad_records_are_named_and_unused_keys_are_not_judged(save):
    lines = ['{"x": "a", "y": "b", "z": 1, "z": "\\ud800"}', "{", '{"x": "a"}', '{"x": "a", "y": "b"}', "[]"]
    with pytest.raises(UserError, match=r"jsonl, line 2: .*line 3: .*line 5: "):
        pairs(save("a.jsonl", "\n".join(lines)), "x", "y")


def saved_every_way(frame, folder):
    frame.to_parquet(folder / "a.parquet")
    frame.to_feather(folder / "feather")
    frame.to_json(folder / "a.jsonl", orient="records", lines=True)
    files = [folder / name for name in ("a.parquet", "feather", "a.jsonl")]
    return [frame, frame.to_dict("records"), pyarrow.Table.from_pandas(frame), *files]


def test_a_list_of_references(tmp_path):
    frame = pandas.DataFrame({"x": ["a", "b", "c"], "y": [["one", "two"], [], ["three", ""]]})
    for source in saved_every_way(frame, tmp_path):
        (_, first), (_, last) = pairs(source, "x", "{x}: {y}", missing="skip")
        assert isinstance(first, References) and first == "a: one"
        assert (first.texts, last.texts) == (("a: one", "a: two"), ("c: three",))
        with pytest.raises(UserError, match="2: column 'y' has no value"):
            pairs(source)
        with pytest.raises(UserError, match=r"1: column 'y' holds .* isn't text"):
            pairs(source, "y", "x")
    squad = [{"question": "a", "answers": [{"text": "one"}, {"text": "two"}]}]
    assert pairs(squad, "question", "answers.text")[0][1].texts == ("one", "two")


def test_whole_numbers_stay_whole(tmp_path):
    frame = pandas.DataFrame({"x": ["a", "b", "c"], "y": [1, None, 20], "score": [1, 2, 2.5]})
    frame.to_csv(tmp_path / "a.csv")
    frame.to_excel(tmp_path / "a.xlsx")
    sources = [*saved_every_way(frame, tmp_path), tmp_path / "a.csv"]
    for source in [*sources, frame.dropna(), tmp_path / "a.xlsx"]:
        assert pairs(source, "x", "y", missing="skip") == [("a", "1"), ("c", "20")]
    for source in sources:
        assert [score for _, score in pairs(source, "x", "score")] == ["1.0", "2.0", "2.5"]


def test_class_labels_read_as_their_names_and_images_are_left_alone(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])}
    columns = {"text": ["a", "b", "c"], "label": [1, -1, 0], "image": [{"bytes": b"no image", "path": None}] * 3}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features, image=datasets.Image()))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(str(tmp_path / "saved"))
    for source in (dataset, dataset.to_iterable_dataset(), tmp_path / "a.parquet", tmp_path / "saved/*.arrow"):
        assert pairs(source, "text", "label", missing="skip") == [("a", "yes"), ("c", "no")]
    assert pairs(dataset, "text", "label", lenient=True) == [("a", "1"), ("b", "-1"), ("c", "0")]


@pytest.mark.parametrize("write", [pyarrow.parquet.write_table, pyarrow.feather.write_feather])
def test_only_the_used_columns_count_towards_the_limit(tmp_path, monkeypatch, write):
    monkeypatch.setattr(input_files, "ALWAYS_ALLOWED_BYTES", 0)
    write(pyarrow.table({"text": ["a"] * 50, "big": ["x" * 100_000] * 50}), tmp_path / "a", compression="zstd")
    assert read_texts(tmp_path / "a", "text") == ["a"] * 50
    with pytest.raises(UserError, match="expands beyond the limit"):
        read_texts(tmp_path / "a", "big")
    monkeypatch.setattr(table, "MAX_ROWS", 49)
    with pytest.raises(UserError, match="limit of 49 rows"):
        read_texts(tmp_path / "a", "text")


def workbook(path, rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_merged_cells_give_their_value_to_each_row(tmp_path):
    rows = [["A title"], ["text", "label"], [], ["a", "yes"], ["b"], ["c", "no"], ["d"]]
    file = workbook(tmp_path / "a.xlsx", rows, ["A1:B1", "A2:A3", "B2:B3", "B4:B5"])
    assert pairs(file, missing="empty") == [("a", "yes"), ("b", "yes"), ("c", "no"), ("d", "")]


@pytest.mark.parametrize("header", [[], [["text", "label"]]])
def test_a_sheets_other_cells_do_no_harm(tmp_path, header):
    rows = [["a", "yes", "=LEN(A2)"], ["b", "yes"], ["c", "no"], ["d", "no"], ["e", "no"], [None, None, None, "#REF!"]]
    assert pairs(workbook(tmp_path / "a.xlsx", header + rows)) == [tuple(row[:2]) for row in rows[:-1]]


def test_a_sheet_of_remarks_is_passed_over(tmp_path):
    book = openpyxl.load_workbook(workbook(tmp_path / "a.xlsx", [["text", "label"], ["a", "yes"]]))
    book.create_sheet("Read me", 0).append(["Exported on Monday."])
    book.save(tmp_path / "a.xlsx")
    assert pairs(tmp_path / "a.xlsx") == [("a", "yes")]


def test_excels_errors_are_missing_values(tmp_path):
    file = workbook(tmp_path / "a.xlsx", [["text", "label"], ["a", "yes"], ["b", "#N/A"], ["#NAME?", "no"]])
    with pytest.raises(UserError, match=r"row 3: column 'label' has Excel's error #N/A.*row 4.*missing='skip'"):
        pairs(file)
    assert pairs(file, missing="skip") == [("a", "yes")]
    assert read_texts(file, "text") == ["a", "b", ""]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'<row r="2"', b'<row r="2000000000"', "limit of 1,048,576 rows"),
        (b"<row", b" " * 2_000_000 + b"<row", "expands"),
    ],
    ids=["rows", "size"],
)
def test_a_workbooks_limits(tmp_path, monkeypatch, old, new, message):
    monkeypatch.setattr(input_files, "ALWAYS_ALLOWED_BYTES", 1_000_000)
    small = zipfile.ZipFile(workbook(tmp_path / "small.xlsx", [["text"], ["a"]]))
    with small, zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as changed:
        for part in small.namelist():
            changed.writestr(part, small.read(part).replace(old, new))
    with pytest.raises(UserError, match=message):
        read_texts(tmp_path / "a.xlsx", "text")


def test_json_values_stay_as_typed_and_may_be_nested(save):
    file = save("a.jsonl", '{"a": {"b": [1.10, true]}, "c.d": 1e3}')
    assert pairs(file, "{a.b.0} {a.b.1}", "c.d") == [("1.10 true", "1e3")]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"x": "a", "y": "b",}', "line 2: column 2. isn't valid JSON"),
        ('{"x": "a"}', "line 2: column 'y' has no value.*missing='skip'"),
        ('{"x": "a", "y": NaN}', "line 2: column 'y' has no value"),
        ('{"x": "a", "y": [["b"]]}', "line 2: column 'y' holds .* as in 'y.0'"),
        ('{"x": "a", "y": "\\ud800"}', "line 2: column 'y' .* isn't valid Unicode"),
        ('{"x": "a", "y": "b", "x": "c"}', "line 2: an object has the key 'x' twice"),
        ('["a", "b"]', "line 2: it should be a dict"),
        pytest.param("[" * 101 + "]" * 101, "line 2: nested beyond the limit of 100", id="deep"),
        pytest.param("[" * 100_000, "line 2: nested beyond the limit of 100", id="endless"),
    ],
)
def test_broken_json(save, second, message):
    with pytest.raises(UserError, match=message):
        pairs(save("a.jsonl", '{"x": "a", "y": "b"}\n' + second), "x", "y")


def test_missing_values_on_request():
    rows = [("a", None), ("b", 1), (float("nan"), "c")]
    assert pairs(rows, missing="skip") == [("b", "1")]
    assert pairs(rows, missing="empty") == [("a", ""), ("b", "1"), ("", "c")]


@pytest.mark.parametrize("missing", ["empty", "skip"])
@pytest.mark.parametrize("value", ["a", {"bodies": "a"}, ["a"]])
def test_a_nested_part_that_no_row_has_is_refused(value, missing):
    with pytest.raises(UserError, match=r"no row has 'text\.body'. At row 2"):
        pairs([{"text": None, "y": "b"}, {"text": value, "y": "b"}], "text.body", "y", missing=missing)


def test_a_nested_part_may_be_rare():
    rows = [{"x": {}, "y": []}] * 200 + [{"x": {"body": "a"}, "y": []}]
    assert pairs(rows, "x.body", "y.0", missing="empty") == [("", "")] * 200 + [("a", "")]


def test_parquet(tmp_path, save):
    columns = {**COLUMNS, "score": pyarrow.array([0.1, 2], "float32"), "pair": [{"en": "a"}, {"en": "b"}]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "unnamed", row_group_size=1)
    assert pairs(tmp_path / "unnamed", "text", "label") == EXAMPLES
    assert pairs(tmp_path / "unnamed", "pair.en", "score") == [("a", "0.1"), ("b", "2.0")]
    with pytest.raises(UserError, match="as Parquet"):
        pairs(save("cut.parquet", (tmp_path / "unnamed").read_bytes()[:-20]))


def test_xlsx_cells_read_as_shown(tmp_path, save):
    shown = [
        *[("007", "General", "007"), (7, "000", "007"), (1, "0.0", "1.0"), (0.125, "0%", "13%"), (3, "General", "3")],
        *[
            (0.1 + 0.2, "General", "0.3"),
            (True, "General", "TRUE"),
        ],
        *[(0.00001, "General", "0.00001"), (-1.5e20, "General", "-150000000000000000000")],
        (datetime.datetime(2024, 2, 1), "yyyy-mm-dd", "2024-02-01"),
    ]
    book, file = openpyxl.Workbook(), tmp_path / "a.xlsx"
    sheet = book.create_sheet("Data")
    for row in (["A title"], [], ["Text", "Label"]):
        sheet.append(row)
    for value, number_format, _ in shown:
        sheet.append(["x", value])
        sheet.cell(sheet.max_row, 2).number_format = number_format
    book.create_sheet("Sums").append(["x", "=1+1"])
    book.create_sheet("Later").append(["x", "y"])
    book["Later"].append([1, 2])
    book.save(file)
    assert pairs(file, "x", "y") == [("1", "2")]
    assert pairs(file, "text", "label") == pairs(file, sheet="Data") == [("x", text) for *_, text in shown]
    for source, sheet, message in [
        (file, None, "has data in the sheets .*Set sheet"),
        (file, "Sums", "formula in B1 has no saved result"),
        (file, "data", "Did you mean 'Data'"),
        (save("cut.xlsx", file.read_bytes()[:-50]), None, "xlsx file that is cut short"),
    ]:
        with pytest.raises(UserError, match=message):
            pairs(source, sheet=sheet)


@pytest.mark.parametrize(
    "source", [EXAMPLES, RECORDS, COLUMNS, np.array(EXAMPLES), pandas.DataFrame(RECORDS), pyarrow.table(COLUMNS)]
)
def test_sources_in_memory(source):
    assert pairs(source) == EXAMPLES


def test_a_frames_types_and_gaps():
    frame = pandas.DataFrame({"n": [1, 2], "x": np.float32([0.1, 2]), "gap": pandas.array([1, None], "Int64")})
    assert pairs(frame, "n", "x") == [("1", "0.1"), ("2", "2.0")]
    with pytest.raises(UserError, match="row 2: column 'gap' has no value"):
        pairs(frame, "n", "gap")


def test_a_hugging_face_dataset(monkeypatch, cache):
    dataset = pytest.importorskip("datasets").Dataset.from_list(RECORDS)
    assert pairs(dataset.with_format("numpy")) == pairs(dataset.to_iterable_dataset()) == EXAMPLES
    assert pairs(dataset.select([1])) == EXAMPLES[1:]
    monkeypatch.setattr(row_cache, "MEMORY_LIMIT", 0)
    for rows in ([0, 1], [1, 0]):
        indexed = (
            row_cache.RowCache(dataset.select(rows), ColumnRequest({"inputs": None, "targets": None}, Options()), "It")
            .read()
            .rows
        )
        assert list(indexed) == [EXAMPLES[row] for row in rows]
    assert len(list(cache.glob("*/*.sqlite"))) == 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("a", "b"), ("c",)], "row 2: it should have 2 fields"),
        ([("a", "b"), "cd"], "row 2: it should"),
        (3, "A source must"),
    ],
)
def test_broken_lists(rows, message):
    with pytest.raises(UserError, match=message):
        pairs(rows)


def test_globs_and_lists_of_files(tmp_path, save):
    (tmp_path / "d [1]").mkdir()
    second = save("d [1]/b.csv.gz", gzip.compress(b"label;text\n4;3"))
    first = save("d [1]/a.csv", "text,label\n1,2")
    save("d [1]/._a.csv", b"\0")
    assert pairs(tmp_path / "d [1]" / "*.csv*") == pairs([str(first), second]) == [("1", "2"), ("3", "4")]
    for name, message in [("*.tsv", "No file matches"), ("d [1]", "only a folder"), ("d [1]/a.cvs", "mean 'a.csv'")]:
        with pytest.raises(FileNotFoundError, match=message):
            pairs(tmp_path / name)


def test_line_aligned_files(save):
    files = {"inputs": save("a.en", 'a\t"b\n\n\nc\n\n'), "targets": save("a.de", "x\r\n\r\ny\r\nz")}
    assert pairs(files, "to German: {inputs}", missing="empty") == [
        ('to German: a\t"b', "x"),
        ("to German: ", "y"),
        ("to German: c", "z"),
    ]
    with pytest.raises(UserError, match=r"a\.en has a line 4, but .*short ends"):
        pairs({**files, "targets": save("short", "x\n\ny\n")}, missing="skip")
    with pytest.raises(UserError, match="line-aligned files as"):
        pairs([files["targets"], files["inputs"]])


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_lone_cr_shifts_no_lines(save, capsys, end):
    files = {"inputs": save("a.en", f"a\rb{end}c{end}"), "targets": save("a.de", f"x{end}y\rz{end}")}
    assert pairs(files) == [("a\rb", "x"), ("c", "y\rz")]
    assert "a.de has a carriage return (CR) inside 1 line, from line 2" in capsys.readouterr().err
    assert read_texts(files["inputs"]) == ["a\rb", "c"]
    assert read_texts(save("cr.txt", "a\rb\r")) == ["a", "b"]


def test_texts_to_predict_keep_their_place(save):
    assert read_texts(save("a.txt", 'text\n\n "a\tb \n\n')) == ["text", "", '"a\tb', ""]
    assert read_texts(save("a.txt", "a\n\nb"), "say: {0}") == ["say: a", "", "say: b"]
    assert read_texts(save("a.csv", "id,body\n1,a\n,\n3,\n\n"), "say: {body}") == ["say: a", "", ""]
    assert read_texts(save("a.jsonl", '{"x": "a"}\n\n{"x": null}'), missing="empty") == ["a", "", ""]
    assert read_texts(["a.txt", "", " {0} "]) == ["a.txt", "", " {0} "]
    assert read_texts(pandas.DataFrame(RECORDS), "label") == ["007", "NA"]
    assert read_texts(save("a.tsv", "1\t2"), format="lines") == ["1\t2"]
    with pytest.raises(UserError, match=r"Set inputs to choose.*format='lines'"):
        read_texts(save("a.tsv", "1\t2"))
    with pytest.raises(UserError, match="out of line"):
        read_texts(["a"], missing="skip")


def test_texts_from_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[b"a\nb\n"], daemon=True).start()
    assert Inputs.of(tmp_path / "pipe").for_model(InferenceConfig(templates=["say: {text}"])) == ["say: a", "say: b"]


def test_a_header_that_is_merged_downwards_is_no_example(tmp_path):
    book = openpyxl.Workbook()
    for row in (["text", "label", "size", None], [None, None, "wide", "high"], ["a", "x", 1, 2]):
        book.active.append(row)
    for cells in ("A1:A2", "B1:B2", "C1:D1"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    assert pairs(tmp_path / "a.xlsx", "text", "label") == [("a", "x")]


def test_a_list_of_rows_may_begin_with_a_header(save):
    rows = [("a", "x"), ("b", "y")]
    swapped = [["label", "text"], *(row[::-1] for row in rows)]
    assert pairs(swapped) == pairs(save("a.json", json.dumps(swapped))) == rows
    assert pairs([["one", "two"], *rows], "one", "two") == pairs([["one", "two"], *rows], header=True) == rows
    assert pairs([["A title"], ["one", "two"], *rows], header=2) == rows
    assert pairs([["text", "label"], *rows], header=False) == [("text", "label"), *rows]
    with pytest.raises(UserError, match="no row 9"):
        pairs(rows, header=9)


def test_pandas_tight_orientation_is_read(save):
    tight = {"index": [0], "columns": ["text", "label"], "data": [["a", "x"]], "index_names": [], "column_names": []}
    assert pairs(save("a.json", json.dumps(tight))) == [("a", "x")]


def test_files_with_their_columns_in_different_orders_need_names(save):
    files = [save("a.csv", "en,de\ncat,Katze\n"), save("b.csv", "de,en\nHund,dog\n")]
    for columns in ((), (0, 1)):
        with pytest.raises(UserError, match=r"b\.csv has the columns of .*a\.csv in another order.* by name"):
            pairs(files, *columns)
    assert pairs(files, "en", "de") == [("cat", "Katze"), ("dog", "Hund")]


def test_a_named_key_may_first_come_far_down():
    records = [{"text": "a"}] * table.HEAD_ROWS + [{"text": "b", "note": "c"}, {"text": "d", "label": {"name": "x"}}]
    assert pairs(records, "text", "label.name", missing="skip") == [("d", "x")]
    with pytest.raises(UserError, match="no column 'topic'"):
        pairs(records, "text", "topic", missing="skip")


def test_a_datasets_transform_is_not_dropped_in_silence():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"text": ["a"], "label": ["x"]}).with_transform(dict)
    with pytest.raises(UserError, match="has a transform"):
        pairs(dataset)
    assert pairs(dataset.with_format(None)) == [("a", "x")]
