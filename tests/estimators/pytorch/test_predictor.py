"""Generation and scoring on one device: threads, prepacked weights, int8 and CUDA graphs."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ipu_t5 import TorchEstimator, UserError
from ipu_t5.core import versions
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.estimators.pytorch.cuda_graphs import GraphRecorder
from ipu_t5.estimators.pytorch.weight_prepacking import prepacked
from ipu_t5.models.losses import TokenLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import flat_features
from ipu_t5.nn.kernels.onednn import int8_product
from tests import tiny
from tests.fast_paths import (
    LABELLED,
    SEARCHES,
    WIDE_HEADS,
    needs_gpu,
    needs_int8,
    predictor,
    talkative,
    tokens_of,
)


def test_threads_share_a_model_that_has_yet_to_load(make_model):
    texts, model = [text for text, _ in tiny.pairs(8)], make_model(sequence_length=8)
    expected, filters = make_model(sequence_length=8).predict(texts, beam_size=2), list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: model.predict([text], beam_size=2)[0], texts)) == expected
    assert warnings.filters == filters


def test_a_step_that_cant_be_recorded_still_runs(monkeypatch, capsys):
    def refuse():
        raise RuntimeError("no graphs here")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", refuse)
    record = GraphRecorder(torch.device("cpu"))
    assert [record(lambda: 7)() for _ in range(2)] == [7, 7]
    assert capsys.readouterr().err.count("without CUDA graphs") == 1


@pytest.mark.parametrize("change", [lambda weight: weight.mul_(2), lambda weight: weight.data.mul_(2)])
def test_packed_weights_are_kept_until_the_weights_change(change):
    network = T5.random(tiny.T5_1_1, seed=0)
    before, copy = predictor(network).score(LABELLED), prepacked(network, "float32")
    assert prepacked(network, "float32") is copy
    with torch.no_grad():
        change(network.lm_head.weight)
        expected = [-TokenLoss(network)(**flat_features([example], tiny.T5_1_0)).sum().item() for example in LABELLED]
    assert predictor(network).score(LABELLED) == pytest.approx(expected, abs=1e-3) != before


@needs_int8
@pytest.mark.parametrize("has_vnni", [False, versions.cpu_has_vnni()])
def test_an_int8_product_is_accurate_for_small_tokens_beside_large_ones(has_vnni, monkeypatch):
    monkeypatch.setattr(versions, "cpu_has_vnni", lambda: has_vnni)
    torch.manual_seed(0)
    x, weight = torch.randn(4, 256) * torch.tensor([[1e-3], [1], [1e4], [0]]), torch.randn(64, 256)
    weight[:32] *= 1000
    found, expected = int8_product(weight)(x), x @ weight.t()
    for half in (slice(32), slice(32, None)):
        assert ((found - expected)[:, half].norm(dim=1) <= 0.025 * expected[:, half].norm(dim=1)).all()


@needs_int8
def test_int8_scores_survive_a_huge_feature_that_the_head_ignores():
    """As in every released T5."""
    network = T5.random(tiny.T5_1_1, seed=0)
    with torch.no_grad():
        network.decoder.final_layer_norm.weight[0], network.lm_head.weight[:, 0] = 1000, 0.25
    exact, rounded = (predictor(network, precision=precision).score(LABELLED) for precision in ("float32", "int8"))
    assert rounded == pytest.approx(exact, rel=0.03)


@needs_int8
def test_int8_scores_are_near_float32s_and_it_refuses_to_train(tmp_path, pieces, task):
    network = T5.random(tiny.T5_1_1, seed=0)
    exact, rounded = (predictor(network, precision=precision).score(LABELLED) for precision in ("float32", "int8"))
    assert rounded == pytest.approx(exact, rel=0.03) and rounded != exact
    with pytest.raises(UserError, match="inference only"):
        tiny.model(tmp_path, pieces, estimator=TorchEstimator("cpu", "int8")).train(task, 1)


def test_int8_is_refused_where_it_has_no_kernel(monkeypatch):
    monkeypatch.setattr(versions, "cpu_can_prepack", lambda _: False)
    with pytest.raises(UserError, match="needs device='cpu', an x86 processor"):
        TorchEstimator("cpu", "int8").describe()


@needs_gpu
@pytest.mark.parametrize("search", SEARCHES[:2])
def test_a_gpu_decodes_from_graphs_what_a_cpu_does(search, capsys):
    (network, prompts), options = talkative(WIDE_HEADS), SearchConfig(max_length=70, **search)
    expected = tokens_of(predictor(network).generate(prompts, options))
    assert tokens_of(predictor(network, "cuda").generate(prompts, options)) == expected
    assert "without CUDA graphs" not in capsys.readouterr().err
