"""metrics.jsonl and TensorBoard's events hold each step once, whatever happens to the run."""

import errno
import shutil

import pytest

import ipu_t5
from ipu_t5.checkpoints.history import History, result_entry
from ipu_t5.training.interrupts import StopWithoutSaving
from tests import attribute_tasks
from tests.reports.reading import labelled_task, lines, read, scalars, tensorboard


class Death(StopWithoutSaving):
    """No checkpoint is saved for it, so it leaves what a kill would."""


class DieAt(ipu_t5.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, run, record):
        if record["step"] == self.step:
            raise Death


def test_a_run_that_dies_in_a_write_resumes_with_each_step_once(make_model, task):
    settings = {"save_checkpoints_steps": 3, "validation": ipu_t5.Validation(every=2, loss_only=True)}
    dying = make_model(callbacks=[DieAt(3)], **settings)
    with pytest.raises(Death):
        dying.train(task, 6)
    folder = dying.model_dir
    watching = tensorboard(folder)
    assert [step for step, _ in scalars(watching, "loss")] == [1, 2, 3]
    for path in (folder / "metrics.jsonl", *folder.glob("events.*")):
        path.write_bytes(path.read_bytes()[:-9])

    first = max(int(path.name.rpartition("-")[2]) for path in folder.glob("model.ckpt-*"))
    history = make_model(learning_rate_schedule=0.5, **settings).train(task, 6)
    recorded = lines(folder, "train")
    assert [entry["step"] for entry in recorded] == [1, 2, 3, 4, 5, 6] and first < 3
    assert [{key: entry[key] for key in history[0]} for entry in recorded[first:]] == history
    validated = [(entry["step"], pytest.approx(entry["metrics"]["loss"])) for entry in lines(folder, "validation")]
    assert [step for step, _ in validated] == [2, 4, 6]
    for board in (tensorboard(folder), watching.Reload()):
        assert scalars(board, "loss") == [(entry["step"], pytest.approx(entry["loss"])) for entry in recorded]
        assert scalars(board, "validation/words/loss") == validated


def test_evaluations_are_recorded_once_and_go_with_their_checkpoints(make_model, task):
    model = make_model(save_checkpoints_steps=1)
    folder = model.model_dir
    model.eval(task, max_length=2)
    model.train(task, 2)
    for step in (2, 1, 2):
        (result,) = model.eval(task, step, max_length=2, beam_size=2)
    recorded = sorted(lines(folder, "eval"), key=lambda entry: entry["step"])
    assert [entry["step"] for entry in recorded] == [0, 1, 2]
    assert recorded[-1]["metrics"] == {"accuracy": result["accuracy"]}
    assert (recorded[-1]["examples"], recorded[-1]["decoding"]) == (12, {"beam_size": 2, "max_length": 2})
    assert [step for step, _ in scalars(tensorboard(folder / "validation_eval"), "eval/words/accuracy")] == [0, 1, 2]

    shutil.rmtree(folder / "model.ckpt-2")
    model.train(task, 3)
    assert [entry["step"] for entry in lines(folder, "eval")] == [0, 1]
    assert [step for step, _ in scalars(tensorboard(folder / "validation_eval"), "eval/words/accuracy")] == [0, 1]


def test_each_attribute_has_a_loss(make_model):
    model = make_model(group_by_attribute=True)
    history = model.train(attribute_tasks.register("moods", {0: 9, 7: 9}), 4)
    board = tensorboard(model.model_dir)
    for attribute in {record["attribute"] for record in history}:
        own = [(each["step"], pytest.approx(each["loss"])) for each in history if each["attribute"] == attribute]
        assert scalars(board, f"loss/{attribute}") == own
    panel = next(axes for axes in model.plot().axes if axes.get_title("left") == "Loss by attribute")
    assert {text.get_text().strip() for text in panel.get_legend().texts} == {str(r["attribute"]) for r in history}


def test_a_log_that_cannot_be_written_costs_no_steps(make_model, task, monkeypatch, capsys):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("ipu_t5.checkpoints.history.atomic_append", full)
    assert len(make_model().train(task, 3)) == 3
    assert capsys.readouterr().err.count("No space left on device") == 1


def test_other_peoples_lines_are_kept_and_undefined_values_are_strict_json(tmp_path, capsys):
    theirs = '{"step": 9, "mine": 1}\nnot JSON\n'
    (tmp_path / "metrics.jsonl").write_text(theirs)
    history = History(tmp_path)
    history.rewind(0, is_new_run=True)
    history.add([result_entry("validation", {"step": 1, "task": "t", "pearson": float("nan"), "note": "text"})])
    text = (tmp_path / "metrics.jsonl").read_text()
    assert text.startswith(theirs) and "NaN" not in text
    assert [entry["metrics"] for entry in history.metrics()] == [{"pearson": None}]
    assert "Skipping 2 damaged lines" in capsys.readouterr().err


def test_a_sample_never_replaces_a_fuller_result(make_model):
    model, task = make_model(), labelled_task()
    model.train(task, 1)
    kept = []
    for count in (3, 6, 3, 3, None, 1):
        model.eval(task, max_examples=count, rank_labels=True)
        kept.append([entry["examples"] for entry in lines(model.model_dir, "eval")])
    assert kept == [[3], [6], [6, 3], [6, 3], [3, 12], [3, 12, 1]]
    _, full, sample = (entry["metrics"]["accuracy"] for entry in lines(model.model_dir, "eval"))
    assert full != sample
    assert scalars(tensorboard(model.model_dir / "validation_eval"), "eval/labels/accuracy") == [
        (1, pytest.approx(full))
    ]
    page = read(ipu_t5.write_report(model.model_dir))
    assert sum(int(count) for row in page.table("confusion")[1:] for count in row[1:]) == 12


@pytest.mark.parametrize("name", ["metrics.jsonl", "settings.jsonl", "reviews.jsonl"])
def test_a_users_file_of_a_records_name_is_left_alone(make_model, task, name):
    model = make_model()
    model.model_dir.mkdir()
    (model.model_dir / name).write_text(own := '{"step": 1, "text": "red"}\n{"text": "cat"}')
    for call in (lambda: model.train(task, 1), lambda: model.eval(task)):
        with pytest.raises(ipu_t5.UserError, match=f"{name}, and ipu_t5 didn't write"):
            call()
    assert {path.name: path.read_text() for path in model.model_dir.iterdir()} == {name: own}
