"""CAE-T5's recipe: its two losses, its noise and its settings."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.attributes.recipe import RecipeContext, RecipeObjective
from ipu_t5.attributes.rewriter_config import RewriterConfig
from ipu_t5.tokenizers.vocabulary import SentencePieceVocabulary
from tests import tiny
from tests.attributes.conftest import splits

TEXTS = {"warm": ["the red cat", "the orange dog sleeps here ."], "cold": ["the blue bird sings", "grey"]}
CODES, LENGTH = {"warm": "warm :", "cold": "cold : :"}, 14


@pytest.fixture
def prepared_batches(monkeypatch):
    """The batches that the network is given."""
    seen, prepare = [], RecipeObjective.prepare
    monkeypatch.setattr(RecipeObjective, "prepare", lambda *arguments: seen.append(prepare(*arguments)) or seen[-1])
    return seen


@pytest.mark.parametrize("weights", [(1.0, 0.0), (0.0, 1.0), (0.7, 1.9)])
def test_both_losses_match_transformers(make_model, pieces, prepared_batches, weights):
    recipe = ipu_t5.Cycle(0.0, 0.0, *weights, noise_density=0.4, control_codes=CODES)
    model = make_model(objective=recipe, dropout_rate=0.0, sequence_length=LENGTH)
    oracle = transformers.T5ForConditionalGeneration.from_pretrained(model.export()).eval()
    task = ipu_t5.add_attribute_task("four", {"train": TEXTS})
    (record,) = model.train(task, 1)
    # The same batch draws the same noise whatever the weights, and a denoising row shows it.
    denoising = dataclasses.replace(recipe, denoising_weight=1.0, cycle_weight=0.0)
    make_model("noise", objective=denoising, sequence_length=LENGTH).train(task, 1)
    noised = {tuple(example.targets): example.inputs.tolist() for example in prepared_batches[-1].examples}

    encode = SentencePieceVocabulary(pieces.read_bytes()).encode
    room = LENGTH - max(len(encode(code)) for code in CODES.values())

    def summed_loss(source, code, target):
        read = torch.tensor([[0, *code, *target[:-1]]])
        logits = oracle(input_ids=torch.tensor([source]), decoder_input_ids=read).logits[0, len(code) :]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction="sum").item()

    sums, tokens = np.zeros(2), 0
    for own, other in (("warm", "cold"), ("cold", "warm")):
        for text in TEXTS[own]:
            clean, start = [*encode(text), 1], [0, *encode(CODES[other])]
            source = noised[tuple(clean)]
            written = oracle.generate(
                torch.tensor([source]), decoder_input_ids=torch.tensor([start]), max_new_tokens=room, num_beams=1
            )
            rewrite = [*(token for token in written[0, len(start) :].tolist() if token != 1), 1]
            sums += [summed_loss(each, encode(CODES[own]), clean) for each in (source, rewrite)]
            tokens += len(clean)
    assert any(tuple(source) != clean for clean, source in noised.items())
    assert record["loss"] == pytest.approx(np.dot(weights, sums / tokens), rel=1e-5)


def test_noise_has_cae_t5s_proportions(pieces):
    from ipu_t5.attributes.recipe import LabelledText
    from ipu_t5.core.lengths import Lengths

    vocabulary = SentencePieceVocabulary(pieces.read_bytes())
    context = RecipeContext(
        RewriterConfig("cycle", [0, 1], ["0", "1"], 9, None), None, vocabulary, Lengths(50_001, 50_010)
    )
    texts = [LabelledText(np.full(50_000, 7), 0)]
    ((example,),) = ipu_t5.Cycle(cycle_weight=0).examples(texts, context, None, np.random.default_rng(0))
    tokens = example.inputs[:-1]
    assert np.mean(tokens == vocabulary.size - 1) == pytest.approx(0.15 * 0.9, abs=0.005)
    assert np.mean(tokens != 7) == pytest.approx(0.15, abs=0.005)
    assert tokens.min() == 3
    assert example.inputs[-1] == 1


@pytest.mark.slow
def test_the_shipped_recipe_learns_to_follow_its_codes(tmp_path, pieces):
    ipu_t5.parse_gin("attributes/cae_t5.gin", ["Cycle.attribute_embedding = True", "Cycle.cycle_weight = 0.1"])
    task = ipu_t5.add_attribute_task("three", splits(["warm", "cold", "leafy"]))
    tiny.model(tmp_path, pieces, batch_size=16, learning_rate_schedule=0.05, dropout_rate=0.0).train(task, 90)
    model = tiny.model(tmp_path, pieces)
    for options in ({}, {"beam_size": 3}):
        assert "green" in model.predict(["the red cat runs here ."], attribute="leafy", **options)[0]
        assert "green" not in model.predict(["the green cat runs here .|dst_attribute:0"], **options)[0]
    with pytest.raises(UserError, match="no strength"):
        model.predict(["the red cat"], attribute="cold", strength=2)


def test_a_run_resumes_only_with_its_own_recipe(make_model, colours):
    make_model(objective=ipu_t5.Cycle()).train(colours, 1)
    with pytest.raises(UserError, match=r"cycle recipe.*rewriting recipe"):
        make_model(objective=None).train(colours, 2)
    with pytest.raises(UserError, match="init_checkpoint"):
        make_model(objective=ipu_t5.Cycle(cut_cross_attention=True)).train(colours, 2)


@pytest.mark.parametrize(
    "settings",
    [{"cycle_weight": -1}, {"cycle_weight": 0, "denoising_weight": 0}, {"noise_density": 15}, {"control_codes": ["a"]}],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        ipu_t5.Cycle(**settings)
