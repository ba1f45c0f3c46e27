"""What is meant to be shared has no absolute path."""

import json
import shutil
from pathlib import Path

import pytest

import ipu_t5
from ipu_t5.reports.paths import ShortPaths
from ipu_t5.reports.runs import read_runs
from tests.reports.reading import Page


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("/home/jo smith/it's/base/", "base"),
        ("/home/jo/run/model.ckpt-5", "run/model.ckpt-5"),
        ("~/private/base", "base"),
        ("C:\\Users\\Jo Smith\\a.csv", "a.csv"),
        ("d:/private/a.csv", "a.csv"),
        ("\\\\server\\private\\a.csv", "a.csv"),
        ("file:///private/a.csv", "a.csv"),
        (f"Config(cache={'/home/jo, jr/my cache'!r}, size=2)", "Config(cache='my cache', size=2)"),
        ("Config(cache={!r})".format("C:\\Users\\O'Neil\\cache"), 'Config(cache="cache")'),
        ("A(b=\"B(files=['/private/a', '/private/b'])\")", "A(b=\"B(files=['a', 'b'])\")"),
        ("Can't read /home/jo smith/a.csv: it is gone", "Can't read a.csv: it is gone"),
        ("from /private/a to C:\\private\\b (twice)", "from a to b (twice)"),
        ("cache=/private/a,size=2", "cache=a,size=2"),
        ({"/private/a.csv": [1, {"files": ["/private/b.csv"]}]}, {"a.csv": [1, {"files": ["b.csv"]}]}),
        (["/one/base", "/two/base", "/one/base/"], ["base", "base (2)", "base"]),
    ],
)
def test_a_path_becomes_its_last_part(given, expected):
    assert ShortPaths().within(given) == expected


@pytest.mark.parametrize(
    "given",
    [
        *("google/flan-t5-small", "runs/base", "../base", "see https://example.org/a/b", "a / b", "</s>", "/", None),
        {"template": "/fix {text} in /etc/hosts", "variable_filter": "/layer_norm/"},
    ],
)
def test_what_is_no_absolute_path_stays(given):
    assert ShortPaths().within(given) == given


def test_reports_cards_exports_and_events_have_none(make_model, task, tmp_path, pieces):
    models = []
    for owner in ("first.private", "second.private"):
        base = make_model("none").export(tmp_path / owner / "base")
        models.append(make_model(f"{owner}/{owner[:3]}", base))
        models[-1].train(task, 2, init_checkpoint=base)
    first, second = models
    first.eval(task, summary_dir=tmp_path / "first.private" / "scores", max_length=2)
    record = first.model_dir / "settings.jsonl"
    call = json.loads(record.read_text())
    assert str(tmp_path) in call["settings"]["model_spec"]
    call["settings"].update(
        estimator="IPUEstimator(cache='C:\\\\first.private\\\\cache')", objective=f"In {tmp_path}/a"
    )
    record.write_text(json.dumps(call) + "\n")

    both = ipu_t5.write_report([first.model_dir, second.model_dir], tmp_path / "both.html")
    shared = [both, ipu_t5.write_report(first.model_dir), *Path(first.export()).iterdir()]
    for file in map(Path, [*shared, *tmp_path.rglob("events.out.*")]):
        for place in (".private", str(tmp_path), str(Path(pieces).parent)):
            assert place.encode() not in file.read_bytes(), file
    assert ["model_spec", "base", "base (2)"] in Page(Path(both).read_text(encoding="utf-8")).table("settings")
    assert json.loads(record.read_text()) == call


def test_runs_that_only_their_whole_paths_tell_apart_are_numbered(make_model, task, tmp_path):
    make_model().train(task, 1)
    copy = shutil.copytree(tmp_path / "run", Path(tmp_path, "copy", *tmp_path.parts[1:], "run"))
    assert [run.name for run in read_runs([tmp_path / "run", copy])] == ["run", "run (2)"]
