"""The judges of rewrites, and the metrics that come from them."""

import math
from unittest import mock

import pytest
import sacrebleu
import torch
import transformers

import ipu_t5
from ipu_t5 import Judges, UserError
from ipu_t5.attributes.evaluation import Rewrite, RewriteScorer
from ipu_t5.attributes.judges import CharNgramClassifier
from ipu_t5.attributes.words import split_clauses

SST_2, GPT_2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert/distilgpt2"
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
ROWS = [
    Rewrite("bad", "good", "i do n't like the soup here .", "i do like the soup here .", ("I like the soup here.",)),
    Rewrite("bad", "good", "it 's awful and cold inside .", "it 's awful and cold inside .", ("It's lovely inside.",)),
    Rewrite("good", "bad", "what a great little place !", "what a nasty little place !", ("What a nasty place!",)),
]
WORDS = {"bad": [f"awful nasty don't {n}" for n in range(20)], "good": [f"great lovely do {n}" for n in range(20)]}


def test_bleu_is_sacrebleus_on_lower_case_with_clitics_joined():
    panel = RewriteScorer(Judges(), list(WORDS), WORDS)
    scores = panel.scores(panel.judge(ROWS))
    rewrites = ["i do like the soup here .", "it's awful and cold inside .", "what a nasty little place !"]
    expected = sacrebleu.corpus_bleu(rewrites, [[row.reference for row in ROWS]], lowercase=True).score
    assert scores["reference_bleu"] == pytest.approx(expected)
    assert scores["good_to_bad/accuracy"] == scores["judge_held_out_accuracy"] == 100
    assert scores["geometric_mean"] == pytest.approx(math.sqrt(scores["accuracy"] * scores["self_bleu"]))


def scores_of(rows):
    panel = RewriteScorer(Judges(), list(WORDS), WORDS)
    return panel.scores(panel.judge(rows))


def test_bleu_on_several_references_is_sacrebleus():
    more = ["It's awful and warm inside.", "What a nasty little place."]
    rows = [ROWS[0], *(row._replace(references=(*row.references, text)) for row, text in zip(ROWS[1:], more))]
    rewrites = ["i do like the soup here .", "it's awful and cold inside .", "what a nasty little place !"]
    expected = sacrebleu.corpus_bleu(rewrites, [[row.reference for row in ROWS], [None, *more]], lowercase=True).score
    several, one = scores_of(rows), scores_of(ROWS)
    assert several["multi_reference_bleu"] == pytest.approx(expected)
    assert several["reference_bleu"] == one["reference_bleu"] < expected
    assert "multi_reference_bleu" not in one


def test_copyings_scores_are_those_of_a_model_that_copies():
    found, copied = scores_of(ROWS), scores_of([row._replace(rewrite=row.source) for row in ROWS])
    names = {name[len("copy_") :] for name in found if name.startswith("copy_")}
    assert names == {"accuracy", "clause_errors", "reference_bleu", "geometric_mean"}
    assert {name: found[f"copy_{name}"] for name in names} == {name: copied[name] for name in names}
    assert found["good_to_bad/copy_accuracy"] == 0


def test_a_half_turned_rewrite_is_accurate_and_has_a_clause_error():
    source, turned = "it was nasty and it was awful", "it was lovely and it was great"
    half = Rewrite("bad", "good", source, "it was nasty and it was great lovely great", (turned,))
    found = scores_of([half, half._replace(rewrite=turned)])
    assert (found["accuracy"], found["clause_errors"]) == (100, 50)
    assert (found["copy_clause_errors"], found["reference_clause_errors"]) == (100, 0)


@pytest.mark.parametrize(
    "clauses",
    [
        ["my dish was salty", "and loved the crab ."],
        ["Fish and chips were fine,", "but the tea, oh!"],
        ["It cost 1,000.50 in all;", "we left at once."],
        ["great !"],
        [""],
    ],
)
def test_clauses(clauses):
    assert split_clauses(" ".join(clauses)) == clauses


def test_the_quick_judge_gains_nothing_from_a_lopsided_task():
    texts = {"common": [f"same words {n}" for n in range(200)], "rare": ["qqqq zzzz", "same words 200"]}
    assert CharNgramClassifier(texts).held_out_accuracy == 50


@pytest.mark.pretrained
@pytest.mark.slow
def test_named_judges_agree_with_transformers():
    labels = {"bad": "negative", "good": "POSITIVE"}
    panel = RewriteScorer(Judges(SST_2, labels, GPT_2, MINI_LM), list(labels), None)
    rows = panel.judge(ROWS)
    assert [row.judged for row in rows] == ["good", "bad", "bad"]
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(GPT_2).encode(f"<|endoftext|>{ROWS[2].rewrite}")])
    loss = transformers.AutoModelForCausalLM.from_pretrained(GPT_2)(tokens, labels=tokens).loss
    assert rows[2].perplexity == pytest.approx(loss.exp().item(), rel=1e-3)
    assert rows[1].similarity == pytest.approx(1, abs=1e-4)
    assert 0.3 < rows[2].similarity < 0.9
    assert panel.scores(rows)["accuracy"] == pytest.approx(200 / 3)

    with pytest.raises(UserError, match=r"\['NEGATIVE', 'POSITIVE'\].*labels="):
        RewriteScorer(Judges(SST_2), list(labels), None)
    with pytest.raises(UserError, match="isn't a trained classifier"):
        RewriteScorer(Judges(MINI_LM), [0, 1], None)


@pytest.mark.slow
def test_judges_go_to_the_estimators_device(trained, three_colours, monkeypatch):
    judge = mock.Mock()
    judge.eval().to.side_effect = InterruptedError
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", mock.Mock())
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lambda *_, **__: (judge, {"missing_keys": []}))
    model = ipu_t5.Model(trained.model_dir, estimator=ipu_t5.TorchEstimator("cpu:0"))
    with pytest.raises(InterruptedError):
        model.eval(three_colours, judges=Judges(similarity="encoder"))
    judge.eval().to.assert_called_once_with("cpu:0")


def test_a_judge_that_isnt_there_is_named(tmp_path):
    with pytest.raises(UserError, match="language_model"):
        RewriteScorer(Judges(language_model=tmp_path), list(WORDS), WORDS)
    with pytest.raises(UserError, match="no 'train' split"):
        RewriteScorer(Judges(), list(WORDS), None)
