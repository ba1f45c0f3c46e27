"""The torch settings of the program around a call."""

import contextlib

import torch


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_callers_torch_settings_change_nothing(make_model, task):
    def use(model):
        predictions = model.predict(["red cat"], beam_size=2, max_length=4, return_scores=True)
        return predictions, model.train(task, 1)[0]["loss"], model.score(["red cat"], ["red"])

    expected = use(make_model("plain"))
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), default_dtype(torch.half):
        found = use(make_model())
    assert found == expected
