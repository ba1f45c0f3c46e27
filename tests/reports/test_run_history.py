"""What is meant to be shared has no absolute path."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece

import ipu_t5
from ipu_t5.reports.run_history import PathShortener, read_runs
from tests import tiny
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
    assert PathShortener().shorten(given) == expected


@pytest.mark.parametrize(
    "given",
    [
        "google/flan-t5-small",
        "runs/base",
        "../base",
        "see https://example.org/a/b",
        "a / b",
        "</s>",
        "/",
        None,
        {"template": "/fix {text} in /etc/hosts", "variable_filter": "/layer_norm/"},
    ],
)
def test_what_is_no_absolute_path_stays(given):
    assert PathShortener().shorten(given) == given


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


def field(number, content):
    """A short one, in protobuf's wire format."""
    return bytes([number << 3 | 2, len(content)]) + content


def test_an_exported_vocabulary_doesnt_tell_what_it_was_trained_on(make_model, tmp_path):
    texts, folder = [text for text, _ in tiny.pairs(200)], tmp_path / "own.private"
    folder.mkdir()
    (folder / "text.txt").write_text("\n".join(texts))
    (folder / "rules.tsv").write_text("41\t61\n")
    sentencepiece.SentencePieceTrainer.train(
        input=folder / "text.txt",
        model_prefix=folder / "own",
        normalization_rule_tsv=folder / "rules.tsv",
        vocab_size=40,
        hard_vocab_limit=False,
        minloglevel=2,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,
    )
    # As trainers with a self_test_sample_size wrote it: field 4 has samples, each with a text and its pieces.
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "own.model")).encode("red cat", out_type=str)
    with (folder / "own.model").open("ab") as file:
        file.write(field(4, field(1, field(1, b"red cat") + field(2, " ".join(pieces).encode()))))
    files = folder / "own.model", Path(make_model(vocabulary=folder / "own.model").export(), "spiece.model")
    own, exported = (file.read_bytes() for file in files)
    assert all(part in own and part not in exported for part in (b"red cat", b".private"))
    before, after = (sentencepiece.SentencePieceProcessor(model_proto=model) for model in (own, exported))
    assert after.encode([*texts, "cAt"]) == before.encode([*texts, "cAt"])
