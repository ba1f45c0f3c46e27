"""Validation and non-finite steps, on the stand-in for poptorch."""

import pytest
import torch

from ipu_t5 import SGD, UserError, Validation
from tests.estimators.ipu.runs import ADAMW, cpu, ipu
from tests.runs import Listener, steps_in, weights_at


def test_validation_sees_the_devices_weights_and_leaves_them_alone(poptorch, make_model, task):
    settings, heard = {"optimizer": ADAMW, "dropout_rate": 0.0, "learning_rate_schedule": 0.01}, {}
    validation = Validation(every=2, max_examples=2, max_length=2)
    for name, estimator in {"ipu": ipu(device_iterations=2), "cpu": cpu()}.items():
        heard[name] = Listener()
        make_model(name, estimator=estimator, validation=validation, callbacks=[heard[name]], **settings).train(task, 4)
    assert len(heard["cpu"].results) == 2
    assert heard["ipu"].results == [
        {**each, "loss": pytest.approx(each["loss"], 1e-4)} for each in heard["cpu"].results
    ]
    plain = make_model(estimator=ipu(device_iterations=2), **settings)
    plain.train(task, 4)
    torch.testing.assert_close(weights_at(make_model("ipu"), 4), weights_at(plain, 4), atol=0, rtol=0)


@pytest.mark.parametrize(("every", "finding"), [(1, "weights at step 1 aren't finite"), (9, "loss at step 2 is nan")])
def test_an_update_that_was_not_finite_is_never_saved(poptorch, make_model, task, every, finding):
    settings = {"optimizer": SGD(weight_decay=999), "learning_rate_schedule": 1e38, "save_checkpoints_steps": every}
    model = make_model(estimator=ipu(), **settings)
    with pytest.raises(UserError, match=f"{finding}, so training stopped without saving"):
        model.train(task, 5)
    assert steps_in(model) == [0]
