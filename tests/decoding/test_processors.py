"""`min_length`, `no_repeat_ngram_size`, `repetition_penalty` and users' processors, against Transformers' own."""

import pytest
import torch
import transformers

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.decoding.options import Decoding
from ipu_t5.decoding.processors import processors_for
from tests import tiny
from tests.inference.oracle import TEXTS, generated

RULES = [{"min_length": 7}, {"no_repeat_ngram_size": 2}, {"repetition_penalty": 1.7}]
ALL_RULES = {name: value for rule in RULES for name, value in rule.items()}


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    return trained.export(tmp_path_factory.mktemp("export"), max_length=12)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_processors_give_transformers_scores(size):
    generator = torch.Generator().manual_seed(size)
    theirs = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.NoRepeatNGramLogitsProcessor(size),
            transformers.MinLengthLogitsProcessor(5, 1),
        ]
    )
    ours = processors_for(Decoding(min_length=5, no_repeat_ngram_size=size, repetition_penalty=1.3), 0, eos_id=1)
    for length in range(1, 14):
        beams, scores = torch.randint(4, (3, length), generator=generator), torch.randn(3, 9, generator=generator)
        expected = theirs(beams, scores.clone())
        for processor in ours:
            scores = processor(beams, scores)
        assert torch.equal(scores, expected)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    "rules", [ALL_RULES, *(pytest.param({**RULES[0], **rule}, marks=pytest.mark.slow) for rule in RULES)], ids=str
)
def test_each_search_gives_transformers_text(folder, rules, beams):
    model, search = ipu_t5.load(folder), {"beam_size": beams, "as_transformers": True}
    expected = generated(folder, TEXTS, num_beams=beams, **({"length_penalty": 0.6} if beams > 1 else {}), **rules)
    assert model.predict(TEXTS, **search, **rules) == expected != model.predict(TEXTS, **search)


def test_samples_keep_the_rules(folder):
    runner = ipu_t5.load(folder).runner
    search = runner.search_config({"temperature": 1.0, "min_length": 6, "no_repeat_ngram_size": 1}, n_best=5)
    found = runner.generate(runner.tokenize("", TEXTS).inputs, search, 0, TEXTS)
    samples = [each.tokens for best in found for each in best]
    assert min(map(len, samples)) == 6
    assert all(len(set(tokens)) == len(tokens) for tokens in samples)
    coldest = {"temperature": 1.0, "keep_top_k": 1, **ALL_RULES}
    assert ipu_t5.load(folder).predict(TEXTS, **coldest) == generated(folder, TEXTS, **ALL_RULES)


@pytest.mark.parametrize("on_ipu", [False, True])
def test_other_decoders_keep_them_too(folder, on_ipu, without_native_kernels):
    estimator = ipu_t5.IPUEstimator(target="rehearsal") if on_ipu else None
    model, expected = ipu_t5.load(folder, estimator=estimator), generated(folder, TEXTS, **ALL_RULES)
    assert model.predict(TEXTS, **ALL_RULES) == expected
    assert "".join(model.stream(TEXTS[0], **ALL_RULES)) == expected[0]


@pytest.mark.parametrize("beams", [1, 2])
def test_a_processor_of_transformers_can_be_added(folder, beams):
    model = ipu_t5.load(folder)
    banned = [model.runner.vocabulary.encode(word) for word in ("red", "cat")]
    processor = transformers.NoBadWordsLogitsProcessor(banned, tiny.EOS_ID)
    options = {"beam_size": beams, "as_transformers": True, "alpha": 1.0, "min_length": 4}
    found = model.predict(TEXTS, logits_processors=[processor], **options)
    assert found == generated(folder, TEXTS, num_beams=beams, bad_words_ids=banned, min_length=4)
    assert found != model.predict(TEXTS, **options)


@pytest.mark.parametrize("search", [{}, {"beam_size": 2}, {"temperature": 1.0}], ids=str)
def test_ruling_out_every_token_is_refused(folder, search):
    with pytest.raises(UserError, match="rule out every next token"):
        ipu_t5.load(folder).predict("red", logits_processors=[lambda ids, scores: scores - torch.inf], **search)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_length": -1}, "min_length must be"),
        ({"min_length": 13}, "above the length cap of 12"),
        ({"no_repeat_ngram_size": 1.5}, "no_repeat_ngram_size must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"logits_processors": len}, "a list of functions"),
        ({"logits_processors": [lambda tokens, scores: None]}, "Return the new scores"),
        ({"min_new_tokens": 3}, "Did you mean 'min_length'"),
    ],
)
def test_bad_options_are_refused(folder, options, message):
    with pytest.raises(UserError, match=message):
        ipu_t5.load(folder).predict("red", **options)


def test_validation_takes_a_processor_and_export_refuses_one(make_model, task):
    calls = []
    decoding = Decoding(max_length=2, logits_processors=[lambda ids, scores: calls.append(ids) or scores])
    model = make_model(validation=ipu_t5.Validation(decoding=decoding))
    model.train(task, 1)
    assert calls
    with pytest.raises(UserError, match="logits_processors is code"):
        model.export(decoding=decoding)
    with pytest.raises(UserError, match="code that a checkpoint can't hold"):
        make_model().train(task, 2)


@pytest.mark.slow
@pytest.mark.pretrained
def test_each_option_gives_transformers_greedy_text_on_flan():
    name, texts = "google/flan-t5-small", ["Write a long story about a dog.", "Is the sky blue?"]
    model = ipu_t5.load(name)
    plain = model.predict(texts, max_length=30)
    for rule in ({"min_length": 12}, {"no_repeat_ngram_size": 3}, {"repetition_penalty": 1.5}):
        expected = generated(name, texts, max_new_tokens=30, **rule)
        assert model.predict(texts, max_length=30, **rule) == expected != plain
        assert "".join(model.stream(texts[0], max_length=30, **rule)) == expected[0]
