"""Callbacks, scripted validation and readers of a run's folder, for tests."""

import json

from safetensors.torch import load_file

import ipu_t5
from ipu_t5 import Validation
from tests import tiny


class Listener(ipu_t5.Callback):
    """Records each event that it is called for."""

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


def steps_in(model):
    return sorted(int(path.name.split("-")[1]) for path in model.model_dir.glob("model.ckpt-*"))


def weights_at(model, step):
    return load_file(model.model_dir / f"model.ckpt-{step}" / "model.safetensors")


class Scripted(Listener):
    """Registers a Task whose metric, "mark", takes the value given for each step."""

    def __init__(self, marks, name="scripted"):
        super().__init__()

        def mark(targets, predictions):
            return {"mark": marks[self.run.step]}

        self.task = ipu_t5.add_task.without_loading_seqio(
            name, {"train": tiny.pairs(40), "validation": tiny.pairs(2)}, metrics=[mark]
        ).name


def scripted_model(make_model, script, keep=1, **settings):
    validation = Validation(**{"every": 1, "metric": "mark", "max_length": 1, **settings})
    return make_model(validation=validation, callbacks=[script], keep_checkpoint_max=keep)
