"""The stand-in's names, Tasks and preprocessors."""

import functools
import importlib

import gin
import pytest

from ipu_t5 import UserError
from ipu_t5.compat.mesh.config import MeshConfig
from ipu_t5.compat.mesh.gin_reader import GinReader, merge_bindings
from ipu_t5.compat.released_models import DEFAULT_VOCABULARY, released_model
from ipu_t5.core import hub
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.data import prompts


def only(dataset):
    (row,) = dataset.as_numpy_iterator()
    return {name: value.decode() for name, value in row.items() if name in ("inputs", "targets")}


def test_both_names_are_one_module_and_a_missing_name_gives_the_nearest(t5):
    for name in ("t5.data.preprocessors", "t5.models.mtf_model", "t5.data.mixtures"):
        assert importlib.import_module(name) is importlib.import_module(f"ipu_t5.compat.{name}")
    mixtures = {"glue_v002_proportional", "wsc_dpr_simple_proportional", "large_supervised_proportional"}
    assert mixtures <= set(t5.data.MixtureRegistry.names())
    assert not hasattr(t5.data, "nothing")
    with pytest.raises(AttributeError, match=r"no t5\.evaluation\.metrics\.span_squad\. The nearest .*: squad"):
        _ = t5.evaluation.metrics.span_squad
    with pytest.raises(ImportError, match="cannot import name 'multi_translate'"):
        from t5.data.preprocessors import multi_translate  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match=r"no t5\.data\.glue_utils\. The nearest .*: utils"):
        importlib.import_module("t5.data.glue_utils")


def test_text_preprocessors_write_what_the_built_in_tasks_do(t5):
    ours, rows = t5.data.preprocessors, tf.data.Dataset.from_tensors
    question = {"id": "1", "question": "Is {it}\\n [1]?", "context": "A\u00a0b,  c.\n", "answers": {"text": ["b, c"]}}
    assert only(ours.squad(rows(question))) == {name: prompts.squad(question)[name] for name in ("inputs", "targets")}
    assert only(ours.glue(rows({"b": "{a}", "a": "x", "label": 1, "idx": 0}), "qqp", ["no", "yes"])) == {
        "inputs": "qqp a: x b: {a}",
        "targets": "yes",
    }
    assert only(ours.translate(rows({"en": "Hi", "cs": "Ahoj"}), "cs", "en")) == {
        "inputs": "translate Czech to English: Ahoj",
        "targets": "Hi",
    }
    assert only(ours.preprocess_tsv(rows('"a"\t{0}'), inputs_format="q: {0} {x}")) == {
        "inputs": 'q: "a" {x}',
        "targets": "{0}",
    }


def test_a_task_in_the_older_style_and_its_rate(t5, tmp_path, pieces):
    (tmp_path / "old.tsv").write_text("header\nred cat\tred\nblue dog\tblue\n")
    t5.data.TaskRegistry.remove("old")
    t5.data.TaskRegistry.add(
        "old",
        t5.data.TextLineTask,
        split_to_filepattern={"train": str(tmp_path / "old.tsv")},
        skip_header_lines=1,
        text_preprocessor=[functools.partial(t5.data.preprocessors.parse_tsv, field_names=["targets", "inputs"])],
        postprocess_fn=[t5.data.postprocessors.lower_text, t5.data.postprocessors.string_to_float],
        metric_fns=[t5.evaluation.metrics.accuracy],
        sentencepiece_model_path=str(pieces),
    )
    task = seqio.get_mixture_or_task("old")
    first, _ = task.get_dataset({"inputs": 8, "targets": 2}, "train", shuffle=False).as_numpy_iterator()
    assert first["targets"].tolist() == [*task.output_features["targets"].vocabulary.encode("red"), 1]
    assert task.postprocess_fn("1E1") == 10
    assert t5.data.rate_num_examples(task, scale=8, maximum=9, temperature=2) == 3


@pytest.mark.slow
def test_the_span_objective_from_gin_hides_spans_and_loses_nothing(t5, vocabulary):
    gin.parse_config_file("objectives/span.gin")
    gin.parse_config("inputs_length = 32")
    documents = tf.data.Dataset.from_tensor_slices({"targets": tf.reshape(tf.range(1000, 1068), [2, 34])})
    features = dict.fromkeys(["inputs", "targets"], seqio.Feature(vocabulary))
    rows = list(t5.data.preprocessors.unsupervised(documents, output_features=features).as_numpy_iterator())
    assert [(len(row["inputs"]), len(row["targets"])) for row in rows] == [(31, 7)] * 2
    tokens = [token for row in rows for side in row.values() for token in side]
    assert sorted(token for token in tokens if token >= 1000) == list(range(1000, 1068))
    assert {token for token in tokens if token < 1000} == {vocabulary.vocab_size - 1, vocabulary.vocab_size - 2}


def test_trivia_qa_parts_words_at_punctuation_and_squad_does_not(t5):
    metrics = t5.evaluation.metrics
    assert metrics.trivia_qa([["Jay Z"]], ["jay-z"])["em"] == 100 and metrics.squad([["Jay Z"]], ["jay-z"])["em"] == 0


def test_released_paths_stand_for_the_hubs(t5, pieces, monkeypatch):
    monkeypatch.setattr(hub, "fetch", lambda repository, names: pieces)
    assert seqio.SentencePieceVocabulary(DEFAULT_VOCABULARY, 100).sentencepiece_model_file == str(pieces)
    assert str(pieces) == t5.data.DEFAULT_SPM_PATH
    assert released_model("gs://t5-data/pretrained_models/base/model.ckpt-999900")[:2] == ("google-t5/t5-base", 999900)
    assert released_model("gs://t5-data/pretrained_models/t5.1.1.xl/").repository == "google/t5-v1_1-xl"
    config = MeshConfig(merge_bindings(GinReader().file("gs://t5-data/pretrained_models/small/operative_config.gin")))
    with config.applied(training=True):
        assert config.training_settings()["learning_rate_schedule"](1_000_000, 1_000_010) == pytest.approx(0.001)
    with pytest.raises(UserError, match="not step 5"):
        released_model("gs://t5-data/pretrained_models/base", 5)
    with pytest.raises(UserError, match="Copy it to this machine"):
        released_model("gs://t5-data/experiments/objectives")


def test_cae_t5s_noise_masks_nine_in_ten_and_draws_the_rest(t5, vocabulary):
    tokens, mask = tf.fill([4000], 2), tf.range(4000) < 2000
    noised = t5.data.preprocessors.noise_token_to_random_token_or_sentinel(tokens, mask, vocabulary, [[1, 2], [3, 4]])
    hidden, shown = noised.numpy().reshape(2, -1)
    assert (shown == 2).all() and (hidden == vocabulary.vocab_size - 1).mean() == pytest.approx(0.9, abs=0.02)
    assert (hidden.min(), hidden.max()) == (3, vocabulary.vocab_size - 1)
