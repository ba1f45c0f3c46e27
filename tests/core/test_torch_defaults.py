"""The torch settings of the program around a call."""

import contextlib

import pytest
import torch

import ipu_t5
from ipu_t5.checkpoints.weights import random_network
from ipu_t5.core.meta_tensors import materialized_copy
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.models.resizing import with_cae_changes, with_new_token_embeddings
from tests import tiny
from tests.fast_paths import generate_as_on_a_gpu
from tests.runs import At

DTYPES = [torch.float64, torch.bfloat16]


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


def use(model, task):
    """The second step's loss depends on the first's update."""
    losses = [record["loss"] for record in model.train(task, 2)]
    searches = [{}, {"beam_size": 2}, {"temperature": 1.0}]
    predictions = [model.predict(["red cat"], max_length=4, return_scores=True, **search) for search in searches]
    return losses, predictions, model.score(["red cat"], ["red"])


def test_the_callers_torch_settings_change_nothing(make_model, task):
    expected = use(make_model("plain"), task)
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), default_dtype(torch.half):
        found = use(make_model(), task)
    assert found == expected


@pytest.mark.parametrize(
    "settings",
    [{}, {"lora": ipu_t5.LoRA()}, {"estimator": ipu_t5.IPUEstimator(target="rehearsal")}],
    ids=["adafactor", "lora", "ipu"],
)
def test_the_callers_default_dtype_changes_no_result(make_model, task, always_sparse, settings):
    expected = use(make_model("plain", **settings), task)
    for dtype in DTYPES:
        with default_dtype(dtype):
            assert use(make_model(str(dtype), **settings), task) == expected


@pytest.mark.parametrize("dtype", DTYPES)
def test_nor_does_it_change_new_weights_or_the_decoder_for_gpus(dtype):
    def results():
        network = materialized_copy(random_network(tiny.T5_1_1, seed=0, defer=True))
        network = with_new_token_embeddings(
            with_cae_changes(network, attribute_embeddings=2), range(190, 194), unknown_id=2, seed=0
        )
        prompts = [Prompt(tiny.example(length, 1).inputs, attribute=length // 7) for length in (3, 7)]
        return network.state_dict(), generate_as_on_a_gpu(network, prompts, SearchConfig(2, max_length=4))

    weights, outputs = results()
    with default_dtype(dtype):
        found_weights, found_outputs = results()
    torch.testing.assert_close(found_weights, weights, rtol=0, atol=0)
    assert found_outputs == outputs


def test_a_call_never_changes_the_default_dtype(make_model, task, monkeypatch):
    changes, seen = [], []
    with default_dtype(torch.float64), monkeypatch.context() as patch:
        patch.setattr(torch, "set_default_dtype", changes.append)
        use(make_model(callbacks=[At(1, lambda run: seen.append(torch.get_default_dtype()))]), task)
    assert (changes, seen) == ([], [torch.float64])
