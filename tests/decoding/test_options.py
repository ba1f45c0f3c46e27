"""`Decoding`, as each method and gin take it."""

import json

import gin
import pytest

import ipu_t5
from ipu_t5 import Decoding, UserError, Validation
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.estimators.pytorch.predictor import TorchPredictor

TEXTS = ["red cat", "blue dog runs"]


@pytest.fixture
def searches(monkeypatch):
    """The settings of each search so far. The searches still run."""
    seen, generate = [], TorchPredictor.generate

    def recording(self, prompts, options, *others, **keywords):
        seen.append(options)
        return generate(self, prompts, options, *others, **keywords)

    monkeypatch.setattr(TorchPredictor, "generate", recording)
    return seen


@pytest.fixture(params=["predict", "eval", "export"])
def method(request):
    return request.param


@pytest.fixture
def decode_with(method, make_model, task, searches, tmp_path):
    """Calls the method on a new model, and returns the beam size and the length cap that it used."""

    def call(**arguments):
        model = make_model()
        if method == "export":
            model.export(tmp_path / "export", **arguments)
            config = json.loads((tmp_path / "export" / "generation_config.json").read_text())
            return config.get("num_beams", 1), config["max_length"] - 1  # Theirs counts the start token.
        getattr(model, method)(TEXTS if method == "predict" else task, **arguments)
        return searches[-1].beam_size, searches[-1].max_length

    return call


def test_a_method_takes_a_decoding_or_keywords_and_keywords_win(decode_with):
    assert decode_with() == (1, 16)
    assert decode_with(decoding=Decoding(beam_size=3, max_length=4)) == (3, 4)
    assert decode_with(beam_size=3, max_length=4) == (3, 4)
    assert decode_with(decoding=Decoding(beam_size=3, max_length=4), beam_size=2) == (2, 4)
    assert decode_with(decoding=Decoding(beam_size=3, max_length=4), beam_size=1, max_length=None) == (1, 16)


def test_gin_binds_decoding_then_the_method_and_python_wins(decode_with, method):
    passed = Decoding(max_length=3)
    gin.parse_config(["Decoding.beam_size = 4", "Decoding.max_length = 5"])
    assert decode_with() == (4, 5)
    assert decode_with(decoding=passed) == (1, 3)
    gin.parse_config(f"Model.{method}.beam_size = 2")
    assert decode_with() == (2, 5)
    assert decode_with(beam_size=3) == (3, 5)
    assert decode_with(decoding=passed) == (1, 3)


def test_a_misspelled_option_is_refused(decode_with, method):
    with pytest.raises(UserError, match=r"'beam_sise'.*Did you mean .?beam_size"):
        decode_with(beam_sise=2)
    with pytest.raises(UserError, match="decoding must be"):
        decode_with(decoding={"beam_size": 2})


@pytest.mark.parametrize("selector", ["Decoding", "Validation", "Model.predict", "Model.eval", "Model.export"])
def test_a_misspelled_option_is_refused_in_gin(selector):
    ipu_t5.parse_gin(bindings=[f"{selector}.top_p = 1.0"])
    with pytest.raises(UserError, match="top_pp"):
        ipu_t5.parse_gin(bindings=[f"{selector}.top_pp = 1.0"])


def test_a_decoding_and_its_keywords_give_the_same_samples(make_model):
    model, options = make_model(), {"temperature": 2.0, "top_p": 0.9, "max_length": 6}
    samples = model.predict(TEXTS, decoding=Decoding(**options), return_scores=True)
    assert samples == model.predict(TEXTS, **options, return_scores=True)
    assert samples != model.predict(TEXTS, max_length=6, return_scores=True)


def test_validation_takes_a_decoding_or_keywords_and_keywords_win():
    decoding = Decoding(beam_size=3, alpha=1.0, max_length=4)
    assert Validation().decoding == Decoding()
    assert Validation(decoding=decoding) == Validation(beam_size=3, alpha=1.0, max_length=4)
    assert Validation(decoding=decoding, beam_size=2, alpha=0.5).decoding == Decoding(2, alpha=0.5, max_length=4)
    with pytest.raises(UserError, match=r"'beam_sise'.*Did you mean .?beam_size"):
        Validation(beam_sise=2)


def test_bindings_of_decoding_do_not_reach_validation(make_model, task, searches):
    gin.parse_config(["Decoding.beam_size = 4", "Validation.max_length = 3"])
    make_model().train(task, 1)
    assert {(search.beam_size, search.max_length) for search in searches} == {(1, 3)}


def test_bindings_do_not_change_a_decoding_that_validation_was_passed():
    passed = Decoding(beam_size=2)
    gin.parse_config(["Decoding.beam_size = 4", "Decoding.alpha = 1.0"])
    assert Validation(decoding=passed).decoding == passed


def test_a_runs_validation_keeps_its_decoding_when_resumed_and_repeated(make_model, task, searches, tmp_path):
    expected = {SearchConfig(beam_size=2, alpha=1.5, max_length=3)}
    first = make_model(validation=Validation(decoding=Decoding(beam_size=2, alpha=1.5, max_length=3)))
    first.train(task, 1)
    assert set(searches) == expected

    searches.clear()
    gin.parse_config("Decoding.beam_size = 4")
    make_model().train(task, 2)
    assert set(searches) == expected

    searches.clear()
    gin.clear_config()
    ipu_t5.parse_gin([first.model_dir / "operative_config.gin"])
    ipu_t5.Model(tmp_path / "again").train()
    assert set(searches) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam_size": 0}, "beam_size must be a positive"),
        ({"beam_size": 2, "temperature": 1.0}, "doesn't sample"),
        ({"keep_top_k": 5}, "Set a temperature"),
        ({"temperature": 1.0, "top_p": 0}, "top_p must be above 0"),
        ({"temperature": -1}, "temperature must be"),
        ({"n_best": 2}, "needs a beam_size of 2"),
    ],
)
def test_contradictory_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        SearchConfig(**options)


def test_a_later_gin_file_wins_however_an_earlier_one_spelled_the_option(decode_with, method):
    ipu_t5.parse_gin(bindings=f"Model.{method}.beam_size = 3")
    ipu_t5.parse_gin("decoding/greedy.gin")
    assert decode_with() == (1, 16)
    ipu_t5.parse_gin("decoding/beam_search.gin")
    assert decode_with() == (4, 16)
    ipu_t5.parse_gin(bindings="Decoding.beam_size = 2")
    assert decode_with() == (2, 16)


def test_a_binding_is_evaluated_only_if_it_is_used_and_errors_are_one_line(make_model):
    gin.parse_config("Decoding.beam_size = %nope")
    assert len(make_model().predict(TEXTS, beam_size=2)) == 2
    with pytest.raises(UserError, match="%nope has no value"):
        make_model().predict(TEXTS)
    with pytest.raises(UserError, match=r"such as 1\.0\.$"):
        make_model().predict(TEXTS, beam_size=1, top_p=0.9)
    with pytest.raises(UserError, match="Did you mean 'top_p'"):
        ipu_t5.parse_gin(bindings="Model.eval.top_pp = 0.5")


def test_a_validations_decoding_beats_bound_and_saved_options(make_model, task, searches):
    make_model(validation=Validation(beam_size=2, metric="accuracy")).train(task, 1)
    gin.parse_config(["Validation.decoding = @Decoding()", "Decoding.beam_size = 3"])
    make_model().train(task, 2)
    assert searches[-1].beam_size == 3
    gin.parse_config("Validation.beam_size = 4")
    assert Validation(decoding=Decoding(beam_size=2)).decoding.beam_size == 2
