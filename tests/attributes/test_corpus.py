"""Attributes with few texts, and samples of many."""

import pytest

import ipu_t5
from ipu_t5.attributes.corpus import Corpus, check_rare_attributes, oversampling_rates
from tests.attributes.conftest import sentences, splits


def corpus_of(**sizes):
    return {name: [f"text {number}" for number in range(size)] for name, size in sizes.items()}


@pytest.mark.parametrize("name", ["Positive", "postive", "positvie"])
def test_a_misspelt_attribute_is_refused(make_model, name):
    task = ipu_t5.add_attribute_task("typo", {"train": corpus_of(positive=20, negative=20, **{name: 2})})
    model = make_model()
    with pytest.raises(ipu_t5.UserError, match=f"'{name}' has only 2 .* misspelling of 'positive'"):
        model.train(task, 1)
    assert not list(model.model_dir.glob("model.ckpt-*"))


@pytest.mark.parametrize(("common", "rare"), [("informal", "formal"), ("category1", "category2"), ("+1", "-1")])
def test_other_rare_attributes_are_only_reported(common, rare, capsys):
    check_rare_attributes(Corpus.of([corpus_of(**{common: 20, rare: 2})], None))
    assert f"['{rare}'] have under 5 texts" in capsys.readouterr().err


def test_a_rare_attribute_gets_a_tenth_of_the_commonests_share():
    texts = corpus_of(common=1000, enough=100, rare=10, stray=2)
    chances = oversampling_rates(Corpus.of([texts], None), [({name: len(own) for name, own in texts.items()}, 1.0)])
    shares = [chance + (1 - sum(chances)) * len(own) / 1112 for chance, own in zip(chances, texts.values())]
    assert [1000 * share / shares[0] for share in shares] == pytest.approx([1000, 100, 100, 2])


def test_steps_that_arent_grouped_see_a_rare_attribute(make_model):
    seen = []

    class Watched(ipu_t5.Infilling):
        def examples(self, texts, *others):
            seen.extend(text.attribute for text in texts)
            return super().examples(texts, *others)

    texts = {"warm": sentences("warm", 3000), "cold": sentences("cold", 8)}
    make_model(objective=Watched(), batch_size=200).train(ipu_t5.add_attribute_task("lopsided", {"train": texts}), 2)
    assert 20 < seen.count(1) < 55 and len(seen) == 400


def test_a_sample_doesnt_keep_step_with_the_rows(make_model):
    held_out = {name: [f"{word} {n}" for n in range(12) for word in ("cat", "dog")] for name in ("warm", "cold")}
    task, model = ipu_t5.add_attribute_task("alternating", {**splits(), "validation": held_out}), make_model()
    model.train(task, 1)
    samples = []
    for seed in (0, 1):
        model.eval(task, max_examples=12, max_length=2, seed=seed)
        samples.append((model.model_dir / "validation_eval" / "alternating_targets").read_text().splitlines())
    assert samples[0] == samples[1] and len(samples[0]) == 24
    assert {text.split()[0] for text in samples[0]} == {"cat", "dog"}
