"""`load` and `TextModel`: their sources and inputs, streaming, and a model's own decoding settings."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ipu_t5
from ipu_t5 import Dataset, Decoding, UserError
from ipu_t5.inference.runner import settled_text
from ipu_t5.tokenizers.vocabulary import ByteVocabulary
from tests import tiny
from tests.inference.oracle import TEXTS, generated

SUMMARIZER = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "min_length": 5, "max_length": 9}


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    return Path(trained.export(tmp_path_factory.mktemp("export")))


@pytest.fixture
def published(exported, tmp_path):
    """Makes a folder as Transformers would have saved it, with these settings in one of its files."""

    def make(settings, file="generation_config.json"):
        folder = shutil.copytree(exported, tmp_path / "published")
        (folder / "inference_config.json").unlink()
        (folder / file).write_text(json.dumps({**json.loads((folder / file).read_text()), **settings}))
        return folder

    return make


def settings_of(folder):
    return json.loads(Path(folder, "generation_config.json").read_text())


def test_a_run_its_checkpoint_and_its_export_answer_as_the_model_does(trained, exported):
    files = {path: path.stat().st_mtime_ns for path in trained.model_dir.rglob("*")}
    sampling = {"temperature": 2.0, "n_best": 2, "return_scores": True}
    for source in (trained.model_dir, str(trained.model_dir / "model.ckpt-60"), exported):
        model = ipu_t5.load(source)
        assert model.predict(TEXTS) == trained.predict(TEXTS) == generated(exported, TEXTS)
        assert model.predict(TEXTS, **sampling) == trained.predict(TEXTS, **sampling)
        assert model.score(TEXTS, "red") == trained.score(TEXTS, ["red"])[0]
    assert ipu_t5.load(trained.model_dir, 0).predict(TEXTS) == trained.predict(TEXTS, checkpoint_steps=0)
    assert files == {path: path.stat().st_mtime_ns for path in trained.model_dir.rglob("*")}


def test_a_model_knows_its_template_and_seed_and_outlives_its_folder(make_model, tmp_path):
    rows = [{"text": text, "first": target} for text, target in tiny.pairs(20)]
    run = make_model(seed=7, lora=ipu_t5.LoRA(rank=2))
    run.train(Dataset(rows, inputs="bird {text}", targets="first"), 1)
    options = {"temperature": 1.0, "max_length": 4, "return_scores": True}
    (expected,) = run.predict(["bird red cat"], inputs=None, **options)
    model = ipu_t5.load(run.model_dir)
    shutil.rmtree(run.model_dir)
    (tmp_path / "rows.csv").write_text("id,text\n1,red cat\n")
    for one in ("red cat", "bird red cat", {"id": 1, "text": "red cat"}):
        assert model.predict(one, **options) == expected
    for several in (
        ["red cat"],
        iter(["red cat"]),
        [{"text": "red cat"}],
        {"text": ["red cat"]},
        tmp_path / "rows.csv",
    ):
        assert model.predict(several, **options) == [expected]
    assert model.predict("red cat", inputs="{0}", **options) != expected
    assert (model.predict(""), model.predict([])) == ("", [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"checkpoint": 5}, "5"),
        ({"checkpoint": "all"}, "best"),
        ({"precision": "int4"}, "precision must be one of"),
        ({"precision": "int8", "estimator": ipu_t5.TorchEstimator("cpu")}, "not both"),
        ({"revision": "main"}, "hub name"),
        ({"dtype": "int8"}, "Did you mean 'precision'"),
    ],
)
def test_bad_arguments_of_load_are_refused(trained, arguments, message):
    with pytest.raises(UserError, match=message):
        ipu_t5.load(trained.model_dir, **arguments)


def test_int8_is_the_estimators(exported, tmp_path):
    same = ipu_t5.Model(tmp_path, exported, estimator=ipu_t5.TorchEstimator("cpu", "int8"))
    scores = ipu_t5.load(exported, precision="int8").score(TEXTS, "red")
    assert scores == same.score(TEXTS, ["red"])[0] != ipu_t5.load(exported).score(TEXTS, "red")


@pytest.mark.slow
def test_load_imports_neither_transformers_models_nor_tensorflow(exported, run_python):
    script = "import sys, ipu_t5; ipu_t5.load(sys.argv[1]).predict('red'); print(*sys.modules)"
    modules = run_python("-c", script, exported).stdout.split()
    assert not [name for name in modules if name.startswith(("transformers.model", "tensorflow", "ipu_t5.attributes"))]


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 3.0, "seed": 3}, {"min_length": 6}, {"max_length": 1}], ids=str
)
def test_a_stream_joins_to_the_prediction(exported, options):
    model = ipu_t5.load(exported)
    for text in (*TEXTS, ""):
        pieces = list(model.stream(text, **options))
        assert "".join(pieces) == model.predict(text, **options) and all(pieces)
    assert list(model.stream(TEXTS[1], beam_size=2)) == [model.predict(TEXTS[1], beam_size=2)]


def test_a_stream_works_as_it_is_read_and_leaves_the_readers_state_alone(exported, without_native_kernels):
    model, steps = ipu_t5.load(exported, precision="bfloat16"), []
    counting = [lambda ids, scores: steps.append(ids) or scores]
    first, second = (model.stream(text, min_length=6, logits_processors=counting) for text in TEXTS[:2])
    start = next(first)
    assert len(steps) == 1
    assert torch.is_grad_enabled() and (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32
    assert ["".join(second), start + "".join(first)] == [model.predict(text, min_length=6) for text in TEXTS[1::-1]]
    with pytest.raises(UserError, match="one text or row"):
        model.stream(TEXTS)


def test_half_a_character_is_held_back():
    vocabulary = ByteVocabulary()
    tokens = vocabulary.encode("a Łódź 猫")
    assert all("a Łódź 猫".startswith(settled_text(vocabulary, tokens[:end])) for end in range(len(tokens) + 1))


@pytest.mark.parametrize(
    "settings",
    [
        SUMMARIZER,
        pytest.param({**SUMMARIZER, "early_stopping": False, "no_repeat_ngram_size": 2}, marks=pytest.mark.slow),
        pytest.param({"num_beams": 4}, marks=pytest.mark.slow),
        {"min_new_tokens": 5, "max_new_tokens": 7, "repetition_penalty": 2.0},
        {"do_sample": True, "top_k": 1, "min_length": 4},
        {"temperature": 3.0, "top_k": 3, "bad_words_ids": None, "typical_p": 0.5, "made_up": 1},
    ],
    ids=str,
)
def test_a_generation_config_means_what_it_does_to_transformers_and_export_keeps_it(published, tmp_path, settings):
    folder = published(settings)
    expected, model = generated(folder, TEXTS), ipu_t5.Model(tmp_path / "run", folder)
    assert ipu_t5.load(folder).predict(TEXTS) == model.predict(TEXTS) == expected
    again = model.export()
    assert ipu_t5.load(again).predict(TEXTS) == generated(again, TEXTS) == expected


def test_old_models_have_their_settings_in_the_config(published):
    folder = published({"min_length": 7, "max_length": 20, "top_k": 50}, "config.json")
    (folder / "generation_config.json").unlink()
    model = ipu_t5.load(folder)
    assert model.predict(TEXTS) == model.predict(TEXTS, Decoding(min_length=7)) != model.predict(TEXTS, Decoding())
    assert model.runner.search_config({}).max_length == 512


def test_options_that_are_passed_win(published, exported):
    folder = published(SUMMARIZER)
    model, plain = ipu_t5.load(folder), ipu_t5.load(exported)
    assert model.predict(TEXTS, beam_size=2, min_length=0) == generated(folder, TEXTS, num_beams=2, min_length=0)
    assert model.predict(TEXTS, temperature=2.0) == plain.predict(TEXTS, temperature=2.0, min_length=5, max_length=8)
    assert model.predict(TEXTS, Decoding()) == plain.predict(TEXTS) != model.predict(TEXTS)
    assert [len(best) for best in model.predict(TEXTS[:1], n_best=3)] == [3]


def test_a_constraint_turns_off_the_models_rules(published):
    pytest.importorskip("llguidance")
    model = ipu_t5.load(published({"min_length": 7, "no_repeat_ngram_size": 1}))
    assert model.predict(TEXTS[0], choices=["red red"]) == "red red"


def test_a_sampling_model_takes_any_search(published, exported):
    model, plain = ipu_t5.load(published({"do_sample": True, "temperature": 3.0})), ipu_t5.load(exported)
    assert model.predict(TEXTS, top_p=0.9) == plain.predict(TEXTS, temperature=3.0, keep_top_k=50, top_p=0.9)
    for options in ({"temperature": 0}, {"beam_size": 2}, {"draft": "input"}):
        assert model.predict(TEXTS, **options) == plain.predict(TEXTS, **options)


def test_an_export_decodes_as_it_was_told_to_until_its_file_is_edited(trained, tmp_path):
    options = {"beam_size": 3, "alpha": 2.0, "min_length": 4, "max_length": 7, "repetition_penalty": 2}
    folder = Path(trained.export(tmp_path / "export", **options))
    model = ipu_t5.Model(tmp_path / "run", folder)
    expected = trained.predict(TEXTS, return_scores=True, **options)
    assert (
        ipu_t5.load(folder).predict(TEXTS, return_scores=True) == model.predict(TEXTS, return_scores=True) == expected
    )
    assert generated(folder, TEXTS) == model.predict(TEXTS, as_transformers=True)
    (folder / "generation_config.json").write_text("{}")
    assert model.predict(TEXTS) == trained.predict(TEXTS)


@pytest.mark.parametrize(
    "settings",
    [
        {"bad_words_ids": [[5]]},
        {"forced_bos_token_id": 0},
        {"eos_token_id": [1, 5]},
        {"do_sample": True, "num_beams": 2},
        {"early_stopping": "never", "num_beams": 2},
        {"length_penalty": -1.0, "num_beams": 1},
        {"num_beams": "four"},
    ],
    ids=str,
)
def test_a_setting_that_we_lack_is_refused_by_name(published, trained, settings):
    model = ipu_t5.load(published(settings))
    with pytest.raises(UserError, match=rf"{next(iter(settings))}=.*ipu_t5.Decoding\(\)"):
        model.predict(TEXTS)
    assert model.predict(TEXTS, Decoding()) == trained.predict(TEXTS)


def test_export_keeps_such_a_setting_for_transformers(published, tmp_path):
    model = ipu_t5.Model(tmp_path / "run", published({"bad_words_ids": [[5]]}))
    assert settings_of(model.export(beam_size=2)).items() >= {"bad_words_ids": [[5]], "num_beams": 2}.items()
    assert "bad_words_ids" not in settings_of(model.export(decoding=Decoding()))


@pytest.mark.parametrize("lora", [None, ipu_t5.LoRA(rank=2)], ids=["whole", "lora"])
def test_a_run_keeps_the_settings_that_its_targets_obey(published, tmp_path, lora):
    folder = published({**SUMMARIZER, "no_repeat_ngram_size": 4})
    pairs = [(text, " ".join(text.split()[:3])) for text, _ in tiny.pairs(40)]  # Shorter than min_length.
    model = ipu_t5.Model(tmp_path / "run", folder, batch_size=4, lora=lora)
    for steps in (1, 2):
        model.train(Dataset(pairs), steps)
    exported = model.export(adapter=bool(lora))
    kept = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 4, "max_length": 513}
    assert settings_of(exported) == {**tiny.T5_1_0.special_ids, **kept}
    expected = Decoding(3, alpha=2.0, no_repeat_ngram_size=4, as_transformers=True, early_stopping=True)
    for source in (model.model_dir, exported):
        runner = ipu_t5.load(source).runner
        assert runner.search_config({}) == runner.search_config(vars(expected))


def test_a_classifier_keeps_none(published, tmp_path):
    model = ipu_t5.Model(tmp_path / "run", published(SUMMARIZER), batch_size=4)
    model.train(Dataset([(text, ["red", "blue"][index % 2]) for index, (text, _) in enumerate(tiny.pairs(20))]), 1)
    assert settings_of(model.export()) == {**tiny.T5_1_0.special_ids, "max_length": 513}


def test_a_loop_is_warned_again_only_when_the_count_has_grown_tenfold(exported, said):
    model = ipu_t5.load(exported)
    for size in (1, 2, 3, 3):
        model.predict(["red \N{SNOWMAN} cat"] * size, max_length=2, logits_processors=[never_ends])
    assert (said().count("vocabulary loses"), said().count("hit the length cap")) == (1, 1)
    model.predict(["red \N{SNOWMAN} cat"] * 4, max_length=2, logits_processors=[never_ends])
    assert "4 of 4 inputs have characters" in said() and "4 of 4 outputs hit the length cap" in said()


def never_ends(tokens, scores):
    return scores.index_fill(1, torch.tensor([1]), -torch.inf)


def test_only_the_invalid_setting_is_blamed(published):
    with pytest.raises(UserError, match="has length_penalty='n/a', which"):
        ipu_t5.load(published({**SUMMARIZER, "length_penalty": "n/a"})).predict("red")
