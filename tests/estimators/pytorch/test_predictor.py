"""Generation and scoring on one device: threads, packed weights, int8 and CUDA graphs."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ipu_t5 import Architecture, Model, TorchEstimator, UserError, load
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.estimators.pytorch.inference_weights import _COPIES
from ipu_t5.models.losses import TokenLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn import quantization
from ipu_t5.nn.features import flat_features
from tests import tiny
from tests.fast_paths import (
    LABELLED,
    predictor,
)


def test_threads_share_a_model_that_has_yet_to_load(make_model):
    texts, model = [text for text, _ in tiny.pairs(8)], make_model(sequence_length=8)
    expected, filters = make_model(sequence_length=8).predict(texts, beam_size=2), list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: model.predict([text], beam_size=2)[0], texts)) == expected
    assert warnings.filters == filters


@pytest.mark.parametrize("change", [lambda weight: weight.mul_(2), lambda weight: weight.data.mul_(2)])
def test_packed_weights_are_kept_until_the_weights_change(change):
    network = T5.random(tiny.T5_1_1, seed=0).eval()
    before, packed = predictor(network).score(LABELLED), _COPIES[network]
    assert predictor(network).score(LABELLED) == before and _COPIES[network] is packed
    with torch.no_grad():
        change(network.lm_head.weight)
        expected = [-TokenLoss(network)(**flat_features([example], tiny.T5_1_0)).sum().item() for example in LABELLED]
    assert predictor(network).score(LABELLED) == pytest.approx(expected, abs=1e-3) != before


def test_int8_scores_survive_a_huge_feature_that_the_head_ignores():
    """As in every released T5."""
    network = T5.random(tiny.T5_1_1, seed=0)
    with torch.no_grad():
        network.decoder.final_layer_norm.weight[0], network.lm_head.weight[:, 0] = 1000, 0.25
    exact, rounded = (predictor(network, precision=precision).score(LABELLED) for precision in ("float32", "int8"))
    assert rounded == pytest.approx(exact, rel=0.03)


def test_int8_scores_are_near_float32s_and_it_refuses_to_train(tmp_path, pieces, task):
    network = T5.random(tiny.T5_1_1, seed=0)
    exact, rounded = (predictor(network, precision=precision).score(LABELLED) for precision in ("float32", "int8"))
    assert rounded == pytest.approx(exact, rel=0.03) and rounded != exact
    with pytest.raises(UserError, match="inference only"):
        tiny.model(tmp_path, pieces, estimator=TorchEstimator("cpu", "int8")).train(task, 1)


def test_a_loaded_model_has_one_copy_of_its_weights_and_needs_no_file(make_model, tmp_path):
    exported, texts = make_model().export(tmp_path / "exported"), [text for text, _ in tiny.pairs(3)]
    model = Model(tmp_path / "new", exported, sequence_length=16, estimator=TorchEstimator("cpu", "int8"))
    expected = model.predict(texts, return_scores=True)
    (network,) = model._loader._networks.values()
    assert all(parameter.is_meta and not vars(parameter) for parameter in network.parameters())
    assert {parameter.dtype for parameter in _COPIES[network].network.inputs.shared.parameters()} == {torch.bfloat16}

    # Whatever needs the weights as they were saved loads them again.
    model.estimator = TorchEstimator("cpu", "float32")
    assert model.predict(texts, return_scores=True) == make_model().predict(texts, return_scores=True) != expected
    model.export(tmp_path / "again")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("exported", "again")}) == 1


def test_int8_keeps_no_float32_weights_from_training_or_an_export(make_model, task, tmp_path):
    model = make_model()
    model.train(task, 1)
    model.estimator = TorchEstimator("cpu", "int8")
    for _ in range(2):
        model.predict(["red cat"], max_length=2)
        assert all(p.is_meta for network in model._loader._networks.values() for p in network.parameters())
        model.export(tmp_path / "exported")


def test_packing_frees_weights_that_were_read_whole_as_meshs_are():
    network = T5.random(tiny.T5_1_0, seed=0)
    expected = predictor(copy.deepcopy(network), precision="int8").score(LABELLED)
    TorchEstimator("cpu", "int8").weight_packer(network)
    assert all(parameter.is_meta and not vars(parameter) for parameter in network.parameters())
    assert predictor(network, precision="int8").score(LABELLED) == expected


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_predicts_and_a_copy_of_a_loaded_one_says_why_not(duplicate, make_model, tmp_path):
    model = make_model("new", make_model().export(tmp_path / "exported"))
    expected = model.predict(["red cat"], return_scores=True)
    assert duplicate(model).predict(["red cat"], return_scores=True) == expected
    with pytest.raises(UserError, match=r"Call ipu_t5\.load in each process"):
        duplicate(load(tmp_path / "exported", device="cpu")).predict("red cat")


def test_int8_in_pytorch_makes_no_whole_matrix_in_float32(monkeypatch):
    weight, x, sizes = torch.randn(2500, 40), torch.randn(3, 40), []
    projection = quantization.Int8Projection(weight, is_head=True)
    monkeypatch.setattr(quantization, "linear", lambda x, matrix: (sizes.append(len(matrix)), x @ matrix.t())[1])
    torch.testing.assert_close(projection(x), x @ weight.t(), atol=0.3, rtol=0)
    assert sizes == [1024, 1024, 452]


def test_a_search_too_large_for_memory_is_refused_before_any_work():
    network, options = T5(Architecture()), SearchConfig(beam_size=1024, max_length=1000)
    with pytest.raises(UserError, match=r"beam_size=1024 and max_length=1000, .* 23 GB, and the limit is 8 GB"):
        predictor(network).generate([Prompt(LABELLED[0].inputs)], options)
    assert network not in _COPIES
