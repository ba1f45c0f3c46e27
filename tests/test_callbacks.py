"""What callbacks hear, and how they stop a run."""

import json

import pytest

import ipu_t5
from ipu_t5 import UserError


class Listener(ipu_t5.Callback):
    def __init__(self):
        self.heard, self.records, self.results = [], [], []

    def on_start(self, run):
        self.run = run
        self.heard.append(f"start {run.first_step}-{run.last_step}")

    def on_step(self, run, record):
        self.records.append(record)
        self.heard.append(f"step {record['step']}")

    def on_validation(self, run, results):
        self.results += results
        self.heard.append(f"validation {run.step}")

    def on_save(self, run, checkpoint):
        assert json.loads((checkpoint / "training_state.json").read_text())["step"] == run.step
        self.heard.append(f"save {run.step}")

    def on_end(self, run):
        self.heard.append(f"end {run.step}")


class At(ipu_t5.Callback):
    """Does something after one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run, record):
        if record["step"] == self.step:
            self.action(run)


def test_callbacks_hear_each_event_in_order_and_can_stop_a_run(make_model, task, capsys):
    listener = Listener()
    model = make_model(callbacks=[At(3, lambda run: run.stop("it is late")), listener], save_checkpoints_steps=2)
    history = model.train(task, 4)
    assert "Stopped at step 3, which is saved, because it is late." in capsys.readouterr().err
    assert listener.records == history
    assert json.loads(json.dumps(listener.run.settings))["batch_size"] == 4
    model.train(task, 4)
    assert listener.heard == [
        *("start 0-4", "save 0", "step 1", "step 2", "save 2", "step 3", "save 3", "end 3"),
        *("start 3-4", "step 4", "save 4", "end 4"),
    ]


def test_a_callback_that_raises_costs_no_steps(make_model, task):
    listener = Listener()
    with pytest.raises(ZeroDivisionError):
        make_model(callbacks=[At(2, lambda run: 1 / 0), listener]).train(task, 9)
    assert listener.heard[-3:] == ["step 2", "save 2", "end 2"]


@pytest.mark.parametrize("callbacks", [[Listener], [print], "tensorboard"])
def test_only_callback_objects_are_taken(make_model, callbacks):
    with pytest.raises(UserError, match=r"subclass of ipu_t5\.Callback"):
        make_model(callbacks=callbacks)
