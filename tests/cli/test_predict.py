"""`ipu-t5 predict --model`: lines and tables, in and out. Other libraries write the inputs and read the outputs."""

import csv
import datetime
import decimal
import gzip
import io
import json
import os
import shutil
import sys
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import ipu_t5
from ipu_t5.data.tables import writers
from ipu_t5.inference import file_prediction
from ipu_t5.inference.text_model import TextModel
from tests import tiny

FORMATS = ["csv", "tsv", "jsonl", "xlsx", "parquet"]
ROWS = [
    {"id": "007", "text": "red cat runs here", "note": 'He said "hi", twice'},
    {"id": "2", "text": "", "note": "no text"},
    {"id": "-3", "text": "blue Łódź sings", "note": "two\nlines"},
    {"id": "4", "text": "green bird", "note": ""},
]
TEXTS = [row["text"] for row in ROWS]


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    return trained.export(tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="module")
def expected(trained):
    return trained.predict(TEXTS)


@pytest.fixture
def predict(command, folder):
    return lambda *flags, status=0: command("predict", "--model", folder, *flags, status=status)


@pytest.fixture
def echo(monkeypatch):
    """Makes the model write its input, so that a test chooses the outputs."""
    monkeypatch.setattr(TextModel, "predict", lambda self, texts, **options: list(map(str, texts)))


@pytest.fixture
def pipe(monkeypatch):
    return lambda text: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def write(name, rows):
    path, kind = Path(name), name.split(".")[1]
    if kind == "jsonl":
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif kind == "xlsx":
        workbook = openpyxl.Workbook()
        for cells in [list(rows[0]), *(list(row.values()) for row in rows)]:
            workbook.active.append(cells)
        for cell in (cell for row in workbook.active.iter_rows() for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
        workbook.save(path)
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="," if kind == "csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    return name


def read(name):
    path, kind = Path(name), name.split(".")[1]
    if kind == "jsonl":
        return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    if kind == "parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    if kind == "xlsx":
        header, *rows = openpyxl.load_workbook(path).active.iter_rows()
        assert not [cell for row in rows for cell in row if cell.data_type == "f"]
        return [{key.value: "" if x.value is None else x.value for key, x in zip(header, row)} for row in rows]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="," if kind == "csv" else "\t"))


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        pytest.param(kind, output, marks=[] if (row - column) % 5 in (0, 2) else pytest.mark.slow)
        for row, kind in enumerate(FORMATS)
        for column, output in enumerate(FORMATS)
    ],
)
def test_every_row_and_column_is_kept(predict, expected, monkeypatch, kind, output):
    monkeypatch.setattr(file_prediction, "_CHUNK_ROWS", 3)
    monkeypatch.setattr(writers, "BATCH_ROWS", 2)
    assert not predict("--input_file", write(f"in.{kind}", ROWS), "--inputs", "text", "--output_file", f"out.{output}")
    assert read(f"out.{output}") == [{**row, "prediction": text} for row, text in zip(ROWS, expected)]
    assert expected[0] != expected[2]


@pytest.mark.parametrize("kind", FORMATS)
def test_no_cell_becomes_a_formula(predict, echo, kind):
    texts = ["=1+1", "@SUM(A1)", "-5", "- a", "a\x01_x0041_"]
    write("in.jsonl", [{"text": text} for text in texts])
    predict("--input_file", "in.jsonl", "--output_file", f"out.{kind}")
    if kind in ("csv", "tsv"):
        texts = ["'=1+1", "'@SUM(A1)", "-5", "'- a", texts[-1]]
    elif kind == "xlsx":
        texts[-1] = "a_x0001__x005F_x0041_"  # Excel's escapes, which openpyxl leaves in.
    assert read(f"out.{kind}") == [{"text": text, "prediction": text} for text in texts]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        (
            "titled.csv",
            "\ufeffMy title\r\nid;text;\r\n=A1;red;aside\r\n\r\n2;=cat;\r\n",
            "\ufeffMy title;;;\r\nid;text;;prediction\r\n=A1;red;aside;red\r\n\r\n2;=cat;;'=cat\r\n",
        ),
        ("bare.tsv", 'id\ttext\n1\ta "b" c\n', 'id\ttext\tprediction\n1\ta "b" c\ta "b" c\n'),
        ("one.csv", "text\nred\n\ncat\n", "text,prediction\nred,red\n\ncat,cat\n"),
        ("header.csv", "id,text\n", "id,text,prediction\n"),
        (
            "typed.jsonl",
            '{"text":"red","n":1.10}\n\n{"text": null, "x": {"y": [true]} }\n',
            '{"text":"red","n":1.10, "prediction": "red"}\n\n{"text": null, "x": {"y": [true]}, "prediction": ""}\n',
        ),
        ("list.json", '[{"text": "red", "n": 1}]', '{"text": "red", "n": 1, "prediction": "red"}\n'),
    ],
    ids=lambda value: value if "\n" not in value and "[" not in value else "",
)
def test_a_text_file_keeps_its_form(predict, echo, name, before, after):
    Path(name).write_bytes(before.encode())
    predict("--input_file", name, "--inputs", "text", "--output_file", "out")
    assert Path("out").read_bytes().decode() == after


def test_other_encodings_compression_and_no_header(predict, echo):
    Path("in.csv.gz").write_bytes(gzip.compress("1,Łódź\n2,red\n".encode("utf-16")))
    predict("--input_file", "in.csv.gz", "--inputs", 1, "--header", "false", "--output_file", "out.csv.gz")
    assert gzip.decompress(Path("out.csv.gz").read_bytes()).decode() == "\ufeff1,Łódź,Łódź\n2,red,red\n"


def test_a_sheet_and_a_parquet_file_keep_their_types(predict, echo):
    row = {"text": "=red", "n": 7, "x": 0.5, "day": datetime.datetime(2020, 1, 2), "yes": True}
    workbook = openpyxl.load_workbook(write("in.xlsx", [row]))
    workbook.active.title, workbook.active["B2"].number_format = "Tickets", "000"
    workbook.save("in.xlsx")
    predict("--input_file", "in.xlsx", "--inputs", "text", "--output_file", "out.xlsx")
    assert read("out.xlsx") == [{**row, "prediction": "=red"}]
    assert openpyxl.load_workbook("out.xlsx")["Tickets"]["B2"].number_format == "000"

    write("in.parquet", [{**row, "nested": {"a": [1, None]}, "cost": decimal.Decimal("1.10"), "raw": b"\xff"}])
    predict("--input_file", "in.parquet", "--inputs", "text", "--output_file", "out.parquet")
    before, after = (pyarrow.parquet.read_table(name) for name in ("in.parquet", "out.parquet"))
    assert after.equals(before.append_column("prediction", [["=red"]]))
    printed = json.loads(predict("--input_file", "in.parquet", "--inputs", "text", "--json_lines"))
    assert printed.items() >= {"n": 7, "nested": {"a": [1, None]}, "cost": "1.10", "prediction": "=red"}.items()


def test_a_classifier_fills_its_template_and_gives_its_confidence(command, make_model):
    pairs = [(f"{label} {text}", label) for text, _ in tiny.pairs(30) for label in ("red", "blue")]
    run = make_model(learning_rate_schedule=0.03, batch_size=16)
    run.train(ipu_t5.Dataset([{"text": x, "label": y} for x, y in pairs], inputs="bird {text}", targets="label"), 25)
    command("predict", "--model", "run", "--input_file", write("in.csv", ROWS), "--output_file", "out.parquet")
    model, rows = ipu_t5.load("run"), read("out.parquet")
    assert [row["prediction"] for row in rows] == model.predict(TEXTS)
    assert rows.pop(1)["confidence"] is None
    for row in rows:
        assert row["confidence"] == pytest.approx(model.classify(row["text"])[row["prediction"]], abs=1e-6)
    again = command("predict", "--model", "run", "--input_file", "out.parquet", "--output_column", "second")
    assert again.startswith("id,text,note,prediction,confidence,second,second_confidence\n")


def test_lines_and_tables_come_from_standard_input(predict, pipe, expected):
    pipe("\n".join(TEXTS))
    assert predict().splitlines() == expected
    pipe("\n".join(TEXTS))
    predict("--output_file", "out.txt")
    assert Path("out.txt").read_text(encoding="utf-8").splitlines() == expected
    pipe(f"id,text\n1,{TEXTS[0]}\n")
    assert predict("--inputs", "text") == f"id,text,prediction\n1,{TEXTS[0]},{expected[0]}\n"
    pipe(TEXTS[0])
    predict("--input_file", "-", "--output_file", "out.csv")
    assert read("out.csv") == [{"text": TEXTS[0], "prediction": expected[0]}]
    pipe("")
    assert predict() == ""


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="It needs /dev/fd.")
def test_a_redirected_stream_is_written_to_and_not_replaced(predict, pipe, expected, monkeypatch):
    access = os.access  # As for any user but root.
    monkeypatch.setattr(os, "access", lambda path, mode: not str(path).startswith("/dev") and access(path, mode))
    with Path("log").open("w", encoding="utf-8") as log:
        print("before", file=log, flush=True)
        pipe("\n".join(TEXTS))
        predict("--output_file", f"/dev/fd/{log.fileno()}")
        Path("stdout").symlink_to(f"/dev/fd/{log.fileno()}")  # As /dev/stdout is.
        pipe(f"id,text\n1,{TEXTS[0]}\n")
        predict("--inputs", "text", "--output_file", "stdout")
        print("after", file=log)
    table = ["id,text,prediction", f"1,{TEXTS[0]},{expected[0]}"]
    assert Path("log").read_text(encoding="utf-8").splitlines() == ["before", *expected, *table, "after"]


def test_a_terminal_gets_an_answer_to_each_line(predict, pipe, expected, monkeypatch):
    pipe("\n".join(TEXTS))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert predict().splitlines() == expected


def test_a_late_tab_makes_every_line_json(predict, echo, pipe, monkeypatch):
    monkeypatch.setattr(file_prediction, "_CHUNK_ROWS", 1)
    pipe("red\na\tb\n")
    assert predict() == '"red"\n"a\\tb"\n'


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--min_length", 6, "--no_repeat_ngram_size", 1], {"min_length": 6, "no_repeat_ngram_size": 1}),
        (["--temperature", 3, "--seed", 5], {"temperature": 3.0, "seed": 5}),
        (["--gin_param", "Decoding.min_length = 7", "--beam_size", 2], {"min_length": 7, "beam_size": 2}),
        (["--sequence_length", 2], {"max_length": 2}),
    ],
    ids=str,
)
def test_flags_are_the_options(predict, pipe, folder, expected, flags, options):
    texts = [text.split(" ")[0] for text in TEXTS] if "--sequence_length" in flags else TEXTS
    pipe("\n".join(TEXTS))
    assert predict(*flags).splitlines() == ipu_t5.load(folder).predict(texts, **options) != expected


def test_precision_and_ignoring_the_generation_config_serve_both_ways_to_name_a_model(command, folder, said, expected):
    Path("in.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    shutil.copytree(folder, "model")
    Path("model/generation_config.json").write_text('{"bad_words_ids": [[5]], "min_length": 9}')
    for model in (["--model", "model"], ["--model_dir", "run", "--model_spec", "model"]):
        flags = ["predict", *model, "--input_file", "in.txt", "--precision", "int8"]
        assert "add --ignore_generation_config" in command(*flags, status=2)
        assert command(*flags, "--ignore_generation_config").splitlines() == expected
    assert "in int8" in said() and "in float32" not in said()


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("id,text\n1,red\n2,red,cat\n", [], "line 3"),
        ("id,text,prediction\n1,red,x\n", [], "--output_column"),
        ("id,text\n1,red\n", ["--output_file", "in.csv"], "is an input of this call"),
        ("id,text\n1,red\n", ["--output_file", "out.json"], "End its name in one of"),
        ("id,text\n1,red\n", ["--output_file", "out.xls"], "End its name in one of"),
        ("id,text\n1,red\n", ["--output_file", "out.xlsx.gz"], "End its name in one of"),
        ("id,text\n1,red\n", ["--model_dir", "run"], "not both"),
        ("id,text\n1,red\n", ["--checkpoint_steps", "all"], "one checkpoint"),
        ("id,text\n1,red\n", ["--top_p", 0.5], "Only sampling uses --top_p. Set a --temperature too"),
        (f"id,text\n{'1' * 40_000},red\n", ["--output_file", "out.xlsx"], "Excel's limit"),
        ("id,text\n1,red\n2,猫\n", ["--strict"], "--strict"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_refused_before_any_decoding(predict, monkeypatch, content, flags, message):
    monkeypatch.setattr("ipu_t5.decoding.scheduler.Scheduler.step", None)
    Path("in.csv").write_text(content, encoding="utf-8")
    assert message in predict("--input_file", "in.csv", "--inputs", "text", *flags, status=2)
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


def test_a_log_shows_progress(predict, echo, pipe, said, monkeypatch):
    monkeypatch.setattr(file_prediction, "_CHUNK_ROWS", 2)
    monkeypatch.setattr(file_prediction, "_SECONDS_BETWEEN_REPORTS", 0)
    pipe("a\nb\nc\n")
    predict()
    assert "Predicted 2 of 3 rows" in said()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_memory_does_not_grow_with_the_rows(predict, echo, monkeypatch, kind):
    monkeypatch.setattr(file_prediction, "_CHUNK_ROWS", 100)
    monkeypatch.setattr(writers, "BATCH_ROWS", 100)

    def peak(count):
        write(f"in.{kind}", [{"id": index, "text": f"{'red cat ' * 30}{index}"} for index in range(count)])
        tracemalloc.start()
        predict("--input_file", f"in.{kind}", "--inputs", "text", "--output_file", "out")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(10)  # Imports what it needs.
    # The peak is the whole process's, so it may once include something else. Rows that are kept would show each time.
    assert any(peak(3500) - peak(500) < 300_000 for _ in range(2))  # The 3,000 texts alone are 900 KB.


def test_choices_get_a_confidence_too(predict, folder):
    pytest.importorskip("llguidance")
    flags = ["--inputs", "text", "--choices", "red", "blue", "--output_file", "out.jsonl"]
    predict("--input_file", write("in.csv", ROWS[::2]), *flags)
    rows = read("out.jsonl")
    assert [row["prediction"] for row in rows] == ["red", "blue"]
    for row, probabilities in zip(rows, ipu_t5.load(folder).classify(TEXTS[::2], ["red", "blue"])):
        assert row["confidence"] == pytest.approx(probabilities[row["prediction"]], abs=1e-6)


def test_chunks_repeat_no_warning_and_end_with_its_total(predict, pipe, said, monkeypatch):
    monkeypatch.setattr(file_prediction, "_CHUNK_ROWS", 2)
    pipe("red \N{SNOWMAN} cat\n" * 7)
    predict("--max_length", 1)
    assert (said().count("vocabulary loses"), said().count("hit the length cap")) == (2, 2)
    assert "In all, 7 outputs hit the length cap" in said() and "In all, 7 inputs" in said()


def test_a_prediction_keeps_its_commas_where_the_input_had_no_quoting(predict, echo):
    Path("in.csv").write_text('id,text\n1,5" dog\n')
    predict("--input_file", "in.csv", "--quoting", "none", "--inputs", "{id}, {text}", "--output_file", "out.csv")
    assert read("out.csv") == [{"id": "1", "text": '5" dog', "prediction": '1, 5" dog'}]


def test_a_repeated_name_gets_a_key_that_no_other_column_has(predict, echo):
    Path("in.csv").write_text("a_2,a,a,text\n1,2,3,red\n")
    printed = predict("--input_file", "in.csv", "--inputs", "text", "--json_lines")
    assert json.loads(printed) == {"a_2": "1", "a": "2", "a_2_2": "3", "text": "red", "prediction": "red"}
