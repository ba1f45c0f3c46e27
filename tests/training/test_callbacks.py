"""What callbacks hear, and how they stop a run."""

import json

import pytest

from ipu_t5 import UserError
from tests.runs import At, Listener


def test_callbacks_hear_each_event_in_order_and_can_stop_a_run(make_model, task, capsys):
    listener = Listener()
    model = make_model(callbacks=[At(3, lambda run: run.stop("it is late")), listener], save_checkpoints_steps=2)
    history = model.train(task, 4)
    assert "Stopped at step 3, which is saved, because it is late." in capsys.readouterr().err
    assert listener.records == history
    assert json.loads(json.dumps(listener.run.settings))["batch_size"] == 4
    model.train(task, 4)
    first_call = ["start 0-4", "save 0", "step 1", "step 2", "save 2", "step 3", "save 3", "end 3"]
    assert listener.heard == [*first_call, "start 3-4", "step 4", "save 4", "end 4"]


def test_a_callback_that_raises_costs_no_steps(make_model, task):
    listener = Listener()
    with pytest.raises(ZeroDivisionError):
        make_model(callbacks=[At(2, lambda run: 1 / 0), listener]).train(task, 9)
    assert listener.heard[-3:] == ["step 2", "save 2", "end 2"]


@pytest.mark.parametrize("callbacks", [[Listener], [print], "tensorboard"])
def test_only_callback_objects_are_taken(make_model, callbacks):
    with pytest.raises(UserError, match=r"subclass of ipu_t5\.Callback"):
        make_model(callbacks=callbacks)
