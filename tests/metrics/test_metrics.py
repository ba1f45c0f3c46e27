"""Each expected value is worked out by hand, or comes from the library that defines the metric."""

import math

import numpy as np
import pytest
from pytest import approx

import ipu_t5
from ipu_t5 import metrics
from ipu_t5.data import postprocessors
from tests import tiny


def test_f1_counts_other_text_as_the_wrong_class():
    # One hit, one miss and one false alarm.
    assert metrics.f1_score_with_invalid([1, 1, 0, 0], [1, -1, -1, 0]) == approx({"f1": 50})


def test_mean_f1_makes_no_class_of_other_text():
    expected = 100 * (2 / 3 + 2 / 3 + 0) / 3
    assert metrics.mean_multiclass_f1(3)([0, 0, 1, 2], [0, -1, 1, 1]) == approx({"mean_3class_f1": expected})
    assert metrics.macro_f1(list("aabc"), list("a?bb")) == approx({"macro_f1": expected})


def test_correlations():
    found = metrics.matthews_corrcoef([1, 1, 1, 0, 0], [1, 1, 0, 0, 1])
    assert found == approx({"matthews_corrcoef": 100 * (2 * 1 - 1 * 1) / math.sqrt(3 * 3 * 2 * 2)})
    assert metrics.pearson_corrcoef([1, 2, 3], [1, 2, 6]) == approx({"pearson_corrcoef": 500 / math.sqrt(2 * 14)})
    assert metrics.spearman_corrcoef([1, 2, 3], [1, 9, 2]) == approx({"spearman_corrcoef": 50})


def test_correlations_read_text():
    assert metrics.pearson_corrcoef(["0", "1", "2"], ["nan", "0", "1.0"]) == approx({"pearson_corrcoef": 100})
    with pytest.raises(ipu_t5.UserError, match="one target is 'high'"):
        metrics.spearman_corrcoef(["1", "high"], ["1", "2"])


@pytest.mark.parametrize("name", ["matthews_corrcoef", "pearson_corrcoef", "spearman_corrcoef"])
def test_an_undefined_correlation_is_zero_with_a_warning(name, caplog, said):
    assert getattr(metrics, name)([0, 1, 1], [1, 1, 1]) == {name: 0}
    assert caplog.messages == [f"Every prediction is the same, so {name} is undefined. It is reported as 0."]


def test_bleu():
    # 5 of 6 words, 3 of 5 pairs, 2 of 4 triples and 1 of 3 quadruples; and 6 words for the reference's 7.
    expected = 100 * math.exp(1 - 7 / 6) * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
    assert metrics.bleu(["a b c d e f g"], ["a b c d E f"]) == approx({"bleu": expected, "bleu_tokenizer": "intl"})
    assert metrics.bleu([["w x y z"], ["a b c d"]], ["a b c d"])["bleu"] == approx(100)
    assert metrics.bleu(["« a b »"], ["«a b»"])["bleu"] == approx(100)  # Only the intl tokenizer splits these.


def test_chrf():
    # Only orders 1 and 2 exist, with precision and recall both 1/2, and then both 0.
    assert metrics.chrf(["ab"], ["ac"]) == approx({"chrf": 25, "chrf_tokenizer": "char"})


def test_rouge_splits_sentences_and_does_not_stem():
    found = metrics.rouge(["cats run . dogs bark"], ["dogs bark . cats running"])
    assert found == approx({"rouge1": 75, "rouge2": 100 / 3, "rougeLsum": 75, "rouge_tokenizer": "ascii"})


def test_rouge_is_rouge_scores_bootstrap_with_seed_0():
    from rouge_score import rouge_scorer, scoring, tokenizers

    targets, predictions = zip(*tiny.pairs(30))
    scorer = rouge_scorer.RougeScorer(["rouge1", "rouge2"], tokenizer=tokenizers.DefaultTokenizer())
    scores, bootstrap = list(map(scorer.score, targets, predictions)), scoring.BootstrapAggregator()
    for score in scores:
        bootstrap.add_scores(score)
    np.random.seed(0)
    expected = {key: 100 * interval.mid.fmeasure for key, interval in bootstrap.aggregate().items()}
    assert metrics.text.bootstrapped_f_measures(scores) == approx(expected, rel=1e-12)


def test_rouge_repeats_and_leaves_numpy_alone():
    targets, predictions = zip(*tiny.pairs(30))
    np.random.seed(1)
    first, draw = metrics.rouge(targets, predictions), np.random.random()
    assert metrics.rouge(targets, predictions) == first
    assert draw == np.random.RandomState(1).random()


def test_squad_takes_the_best_answer():
    found = metrics.squad([["Paris", "The Eiffel Tower"], ["red fox"], "blue"], ["eiffel tower!", "a red big dog", ""])
    assert found == approx({"em": 100 / 3, "f1": 100 * (1 + 0.4 + 0) / 3, "squad_tokenizer": "ascii"})


def test_groups():
    targets = [{"value": value, "group": group} for value, group in zip([1, 0, 1, 1], "abab")]
    predictions = [{"value": value} for value in [1, 0, 1, 0]]
    assert metrics.mean_group_metric(metrics.all_match)(targets, predictions) == {"exact_match": 50}
    assert metrics.deduplicate_metric(metrics.accuracy)(targets, predictions) == {"accuracy": 100}
    assert metrics.multirc_f1_over_all_answers(targets, predictions) == approx({"f1": 80})


@pytest.mark.parametrize(
    ("prediction", "candidate", "expected"),
    [
        ("The Bunny", "fuzzy bunny", 1),
        ("a grey cat", "cat", 1),
        ("Bob", "Bob 's hat", 0),
        ("dog", "cat", 0),
        ("the", "cat", -1),
    ],
)
def test_a_pronouns_referent(prediction, candidate, expected):
    assert postprocessors.wsc_simple(prediction, {"targets_pretokenized": candidate.encode()}) == expected


def test_add_task_takes_metrics_by_name(make_model):
    ipu_t5.add_task("named", {"validation": tiny.pairs(3)}, metrics=["bleu", "chrf", "rouge", "squad", "macro_f1"])
    [result] = make_model().eval("named", max_length=3)
    scores = {"bleu", "chrf", "rouge1", "rouge2", "rougeLsum", "em", "f1", "macro_f1"}
    assert set(result) == {
        "step",
        "task",
        *scores,
        *(f"{name}_tokenizer" for name in ("bleu", "chrf", "rouge", "squad")),
    }
