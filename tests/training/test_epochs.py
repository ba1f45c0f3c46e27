"""Training for a number of epochs."""

import collections
import json

import pytest
import torch

import ipu_t5
from ipu_t5 import Dataset, UserError
from tests import tiny
from tests.data.conftest import write_csv
from tests.runs import At, Listener, steps_in, weights_at

ROWS = [(f"{first} {second}", first) for first in tiny.WORDS[:2] for second in tiny.WORDS[:7]]
SEEN = collections.Counter()


@pytest.fixture
def table(tmp_path):
    return Dataset(write_csv(tmp_path / "a.csv", ROWS), inputs="text", targets="label", validation_size=4)


class Counting(ipu_t5.Objective):
    """Counts how often each input is trained on, in `SEEN`."""

    def prepare(self, batch, predictor):
        SEEN.update(tuple(example.inputs) for example in batch.examples)
        return batch


@pytest.mark.parametrize("pack", [False, True])
def test_a_run_has_each_row_once_an_epoch_and_validates_saves_and_decays(make_model, table, said, pack):
    SEEN.clear()
    listener = Listener()
    model = make_model(
        objective=Counting(), callbacks=[listener], pack=pack, batch_size=1 if pack else 4, sequence_length=12
    )
    history = model.train(table, epochs=3)
    assert list(SEEN.values()) == [3] * 10
    assert [step["examples"] for step in history] == [4, 4, 2] * 3
    assert [step["epoch"] for step in history] == pytest.approx([0.4, 0.8, 1, 1.4, 1.8, 2, 2.4, 2.8, 3])
    assert [step["learning_rate"] for step in history] == pytest.approx([0.001 * left / 9 for left in range(9, 0, -1)])
    assert [result["step"] for result in listener.results] == [3, 6, 9] and steps_in(model) == [0, 3, 6, 9]
    assert "step 9/9  epoch 3.00" in said()


def test_what_is_given_wins(make_model, table):
    listener = Listener()
    model = make_model(learning_rate_schedule=0.01, validation=None, save_checkpoints_steps=4, callbacks=[listener])
    assert {step["learning_rate"] for step in model.train(table, epochs=2)} == {0.01}
    assert steps_in(model) == [0, 4, 6] and not listener.results


@pytest.mark.parametrize("pack", [False, True])
def test_epochs_are_a_total_and_a_stopped_run_resumes_exactly(make_model, table, command, said, pack):
    settings = {"pack": pack, "batch_size": 1 if pack else 4, "sequence_length": 12}
    whole = make_model("whole", **settings)
    whole.train(table, epochs=2.5)
    parts = make_model("parts", **settings, callbacks=[At(4, lambda run: run.stop())])
    parts.train(table, epochs=2.5)
    command("train", "--model_dir", "parts")
    command("train", "--gin_file", "parts/operative_config.gin", "--model_dir", "again")
    assert steps_in(parts)[-1] == 8
    for other in (parts, make_model("again")):
        torch.testing.assert_close(weights_at(other, 8), weights_at(whole, 8), rtol=0, atol=0)
    assert whole.train(table, epochs=2) == [] and "Nothing to do" in said()
    assert sum(step["examples"] for step in whole.train(table, epochs=4)) == 15


def test_a_run_goes_from_steps_to_epochs_and_back(make_model, table, command, tmp_path):
    model = make_model()
    assert model.train(table, 4)[-1]["epoch"] == 1.6
    command("train", "--model_dir", "run", "--epochs", 2)
    assert steps_in(model)[-1] == 5
    command("train", "--model_dir", "run", "--gin_param", "Model.train.steps = 7")
    assert steps_in(model)[-1] == 7


def test_an_ipu_plan_makes_the_same_steps(make_model, table):
    # A constant rate, since the steps of one call to an IPU share theirs.
    settings = {"optimizer": "sgd", "learning_rate_schedule": 0.1, "dropout_rate": 0.0, "validation": None}
    estimator = ipu_t5.IPUEstimator(ipu_t5.IPUConfig(device_iterations=2), target="rehearsal")
    found, expected = (
        make_model(name, **settings, **more).train(table, epochs=2)
        for name, more in (("ipu", {"estimator": estimator}), ("cpu", {}))
    )
    assert [step["loss"] for step in found] == pytest.approx([step["loss"] for step in expected], rel=1e-4)


def test_a_mixtures_epoch_has_as_many_examples_as_its_tasks_have_rows(make_model, table):
    mixture = ipu_t5.add_mixture("both", [table, Dataset(tiny.pairs(5))])
    assert [step["examples"] for step in make_model().train(mixture, epochs=1)] == [4, 4, 4, 3]


def test_a_seqio_task_has_epochs_if_its_size_is_known(make_model, pieces, tmp_path):
    from tests import seqio_tasks

    (tmp_path / "a.tsv").write_text("".join(f"{text}\t{label}\n" for text, label in ROWS))
    vocabulary = seqio_tasks.t5_style(pieces)
    lines = seqio_tasks.register(
        "lines", seqio_tasks.from_file(tmp_path / "a.tsv"), vocabulary, [seqio_tasks.split_at_tab]
    )
    assert [step["examples"] for step in make_model(validation=None).train(lines, epochs=1)] == [4, 4, 4, 2]
    with pytest.raises(UserError, match="doesn't state its size"):
        make_model("other").train(seqio_tasks.register("made", seqio_tasks.from_generator(ROWS), vocabulary), epochs=1)
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "train needs steps or epochs"), ({"steps": 1, "epochs": 1}, "not both"), ({"epochs": 0}, "epochs must be")],
)
def test_one_of_steps_and_epochs_is_needed(make_model, table, arguments, message):
    with pytest.raises(UserError, match=message):
        make_model().train(table, **arguments)


def test_a_test_file_is_evaluated_at_the_end_under_its_own_name(make_model, command, tmp_path):
    write_csv(tmp_path / "a.csv", ROWS[::2])
    write_csv(tmp_path / "b.csv", ROWS[1::2])
    flags = ["--model_dir", "run", "--model_spec", make_model("start").export(), "--sequence_length", 4]
    flags += ["--inputs", "text", "--targets", "label", "--train_file", "a.csv", "--test_file", "b.csv", "--balance"]
    result = json.loads(command("train", *flags, "--epochs", 2))
    assert (result["step"], result["split"]) == (2, "test") and "accuracy" in result
    assert (tmp_path / "run/test_eval/a_inputs").read_text().splitlines() == [text for text, _ in ROWS[1::2]]
    assert not (tmp_path / "run/validation_eval").exists()
    assert "add_task.balance = True" in (tmp_path / "run/operative_config.gin").read_text()
    assert json.loads(command("eval", "--model_dir", "run", "--test_file", "a.csv"))["also_in_train"] == 7


@pytest.mark.parametrize(("before", "after"), [(10, 14), (14, 6)])
def test_epochs_that_are_made_stay_made_when_the_table_grows_or_shrinks(make_model, before, after):
    model = make_model(objective=Counting(), batch_size=8)
    model.train(ROWS[:before], epochs=2)
    SEEN.clear()
    assert model.train(ROWS[:after], epochs=3)[-1]["epoch"] == 3
    assert list(SEEN.values()) == [1] * after


def test_epochs_count_from_zero_for_new_rows_under_the_same_name(make_model):
    model = make_model(batch_size=8)
    model.train(ROWS[:7], epochs=2)
    assert [step["epoch"] for step in model.train(ROWS[6:], epochs=2)] == [1, 2]
    assert model.train(ROWS[6:], epochs=2) == []
