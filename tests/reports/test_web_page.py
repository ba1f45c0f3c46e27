"""The report and the plot."""

import base64
import collections
import os
import random
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import ipu_t5
from ipu_t5 import UserError, cli
from ipu_t5.checkpoints.history import Evaluation, History, result_entry
from ipu_t5.evaluation.classification_report import class_scores, classification_report
from ipu_t5.evaluation.error_analysis import EvalCase, analyze_errors
from tests.reports.reading import MARKUP, Page, labelled_task, read


def test_a_report_has_the_runs_numbers_and_a_comparison_its_differences(make_model, tmp_path, capsys, monkeypatch):
    slower = ipu_t5.Adafactor(beta1=0.5)
    task, models = labelled_task(), [make_model("a/run"), make_model("b/run", batch_size=2, optimizer=slower)]
    for model in models:
        history = model.train(task, 3)
    (result,) = model.eval(task, rank_labels=True)
    page = read(ipu_t5.write_report(model.model_dir))
    assert page.table("results")[1][0] == "3"
    assert float(page.table("results")[1][1]) == pytest.approx(result["accuracy"], abs=0.01)
    targets, outputs = (
        (model.model_dir / "validation_eval" / name).read_text().split("\n")
        for name in ("labels_targets", "labels_3_outputs")
    )
    counts = [list(map(int, row[1:])) for row in page.table("confusion")[1:]]
    assert counts == confusion_matrix(targets, outputs).tolist()
    wrong = {str(number) for number, pair in enumerate(zip(targets, outputs), start=1) if len(set(pair)) > 1}
    assert wrong and {row[0] for row in page.table("worst")[1:]} == wrong

    loss, accuracy, *_ = model.plot(tmp_path / "new" / "curves.png").axes
    assert list(loss.lines[-1].get_ydata()) == [record["loss"] for record in history]
    assert accuracy.lines[0].get_xydata().tolist() == [[3, result["accuracy"]]]
    assert (tmp_path / "new" / "curves.png").read_bytes().startswith(b"\x89PNG")

    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    assert cli.main(["report", "a/run", "b/run"]) == 0
    assert capsys.readouterr().out == "report.html\n"
    differences = [["", "a/run", "b/run"], ["batch_size", "4", "2"], ["optimizer.beta1", "0.0", "0.5"]]
    assert read("report.html").table("settings")[:3] == differences


def test_training_shows_each_class_without_an_eval(make_model, said):
    task = labelled_task()
    model = make_model(validation=ipu_t5.Validation(every=2, rank_labels=True), learning_rate_schedule=0.03)
    model.train(task, 6)
    printed, page = said(), read(ipu_t5.write_report(model.model_dir))
    (result,) = model.eval(task, rank_labels=True)
    targets, outputs = (
        (model.model_dir / "validation_eval" / name).read_text().split("\n")
        for name in ("labels_targets", f"labels_{result['step']}_outputs")
    )
    assert [list(map(int, row[1:])) for row in page.table("confusion")[1:]] == confusion_matrix(
        targets, outputs
    ).tolist()
    assert [row[0] for row in page.table("classes")] == ["Class", "cat", "dog"]
    assert page.texts.index("Results") < page.texts.index("Mistakes") < page.texts.index("Curves")
    table = said().rpartition(f"The validation split of labels at step {result['step']}:\n")[2].strip()
    assert "precision" in table and f"Validation at step {result['step']} on labels:\n{table}" in printed


def test_the_scores_of_each_class_are_scikit_learns():
    generator = random.Random(0)
    labels = [f"class {number:02}" for number in range(14)]
    targets, outputs = generator.choices(labels[:-1], k=200), generator.choices([*labels[1:], "none"], k=200)
    analysis = analyze_errors([EvalCase("", t, o, 0, t, o) for t, o in zip(targets, outputs)], labels)
    *scores, examples = precision_recall_fscore_support(targets, outputs, labels=labels, zero_division=0)
    found = class_scores(analysis)
    assert [(value or 0) / 100 for each in found for value in each[1:4]] == pytest.approx(
        [value for row in zip(*scores) for value in row]
    )
    assert [each.examples for each in found] == examples.tolist() and found[0].precision is found[-1].recall is None
    (target, output), count = collections.Counter(
        pair for pair in sorted(zip(targets, outputs)) if len(set(pair)) > 1
    ).most_common(1)[0]
    assert f"{target!r} as {output!r} ({count})".replace("'none'", "no label") in classification_report(analysis)


def test_a_comparison_marks_the_winner_and_text_mistakes_are_a_diff(tmp_path):
    cases = [EvalCase("", "the red cat 猫が走る", "the <b> cat 犬が走る", 0, "target", "output")]
    for name, metrics in {"a": {"bleu": 9, "wer": 5, "f1": 1}, "b": {"bleu": 7, "wer": 2, "f1": 1}}.items():
        (tmp_path / name).mkdir()
        entry = result_entry("eval", {"step": 1, "task": "words", **metrics}, split="test", examples=1)
        History(tmp_path / name).add_evals([Evaluation(entry, analyze_errors(cases), tmp_path / name)])
    path = ipu_t5.write_report([tmp_path / "a", tmp_path / "b"], tmp_path / "both.html")
    assert [row[2:5] for row in read(path).table("results")[1:]] == [["★ 9", "5", "1"], ["7", "★ 2", "1"]]
    source = Path(path).read_text(encoding="utf-8")
    assert "the <del>red</del> cat <del>猫</del>が走る" in source
    assert "the <ins>&lt;b&gt;</ins> cat <ins>犬</ins>が走る" in source


@pytest.fixture
def marked_up(make_model):
    """A run in which every name and text is markup."""
    task = labelled_task(labels=(MARKUP, "<script>document.title='ran'</script>"), metrics=[odd_metric])
    model = make_model('_<b onclick="x">$^$', sequence_length=100)
    model.train(task, 1)
    model.eval(task, max_length=2)
    return model


def odd_metric(targets, predictions):
    return {MARKUP: 1.0, "control\x00\ud800": float("nan")}


def test_users_text_stays_text(marked_up, make_model, task):
    other = make_model("other")
    other.train(task, 1)
    page = read(ipu_t5.write_report([marked_up.model_dir, other.model_dir], other.model_dir / "both.html"))
    assert MARKUP in page.table("results")[0] and MARKUP in page.table("confusion")[0]
    assert MARKUP in [row[2] for row in page.table("worst")] and marked_up.model_dir.name in page.texts
    assert not {"script", "b", "a", "link"} & {tag for tag, _ in page.tags}
    assert not [name for _, attributes in page.tags for name in attributes if name.startswith("on")]
    pictures = [attributes["src"].split("data:image/svg+xml;base64,") for tag, attributes in page.tags if tag == "img"]
    drawn = [text.strip() for _, data in pictures for text in ElementTree.fromstring(base64.b64decode(data)).itertext()]
    assert f"{marked_up.model_dir.name}, training" in drawn
    assert marked_up.plot()._repr_png_()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_sees_text_too(marked_up, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update" + " --no-sandbox" * (os.geteuid() == 0)
    address = Path(ipu_t5.write_report(marked_up.model_dir)).as_uri()
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", address]
    page = Page(subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout)
    assert MARKUP in page.table("confusion")[0] and "script" not in {tag for tag, _ in page.tags}


def test_mistakes_are_refused_and_overwrite_nothing(make_model, task, tmp_path):
    model = make_model()
    with pytest.raises(UserError, match="There is no run at"):
        model.plot()
    model.train(task, 1)
    for arguments, message in [
        ((tmp_path / "rum",), "Did you mean 'run'"),
        ((tmp_path,), "holds runs, but isn't one"),
        (([],), "no runs to show"),
        ((model.model_dir / "model.ckpt-1",), "nothing in metrics.jsonl"),
        ((model.model_dir, tmp_path), "is a folder"),
        ((model.model_dir, model.model_dir / "metrics.jsonl"), "isn't a report"),
    ]:
        with pytest.raises(UserError, match=message):
            ipu_t5.write_report(*arguments)
    with pytest.raises(UserError, match=r"\.png, \.svg or \.pdf"):
        model.plot(model.model_dir / "metrics.jsonl")
    assert ipu_t5.write_report(model.model_dir) == ipu_t5.write_report(model.model_dir)


@pytest.mark.parametrize(
    ("pairs", "ranked_by", "order"),
    [
        ([("yes", "no"), ("yes", "yes"), ("no", "maybe"), ("no", "no")], "score", [2, 0]),
        ([(1.0, 1.2), (2.0, 5.0), (3.0, "three"), (4.0, 4.0)], "error", [2, 1, 0]),
        ([("a red cat", "a red car"), ("猫が走る", "犬"), ("the same", "the same")], "overlap", [1, 0]),
    ],
)
def test_the_worst_are_chosen_by_the_kind_of_target(pairs, ranked_by, order):
    found = analyze_errors([EvalCase("", str(t), str(o), index - 9, t, o) for index, (t, o) in enumerate(pairs)])
    assert (found["ranked_by"], [case["index"] for case in found["worst"]]) == (ranked_by, order)
    assert found.get("confusion") == ([[1, 0, 1], [1, 1, 0]] if ranked_by == "score" else None)


def test_overlap_with_training_is_a_count_of_examples_and_no_metric(tmp_path):
    runs = [tmp_path / "a", tmp_path / "b"]
    for overlap, run in enumerate(runs, start=1):
        run.mkdir()
        result = {"step": 1, "task": "t", "accuracy": 50.0, "also_in_train": overlap}
        History(run).add([result_entry("eval", result, split="test", examples=9)])
    report = Path(ipu_t5.write_report(runs, tmp_path / "report.html"))
    assert [row[2:5] for row in read(report).table("results")[1:]] == [
        ["50.00", "test", f"9 ({overlap} also trained on)"] for overlap in (1, 2)
    ]
    assert "also_in_train" not in report.read_text(encoding="utf-8")
