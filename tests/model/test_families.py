"""Each family through `Model`, from the hub and from text, against Transformers and PEFT."""

import pytest
import torch
import transformers

import ipu_t5
from tests import tiny
from tests.estimators.ipu import runs
from tests.models import families as networks
from tests.tokenizers import families as tokenizers

pytestmark = pytest.mark.skipif(transformers.__version__ < "5", reason="Transformers 4 keeps stray spaces as tokens")

TOKENIZERS = {"MADLAD-400": "madlad", "UMT5": "umt5", "Pile-T5": "pile_t5", "CodeT5": "codet5"}
PAIRS = [("red cat runs", "red"), ("blue dog", "dog sleeps"), ("green bird sings here", "green"), ("cat", "there")]
INPUTS, TARGETS = map(list, zip(*PAIRS))
EVERYDAY = ("MADLAD-400", "cpu", None)
CASES = [
    pytest.param(*case, marks=() if case == EVERYDAY else pytest.mark.slow, id="-".join(map(str, case)))
    for family in TOKENIZERS
    for case in [(family, "cpu", None), (family, "ipu", 4)]
]


def their_results(model, tokenizer):
    """The greedy texts, and the targets' scores."""
    texts, scores = [], []
    for source, target in PAIRS:
        inputs = tokenizer(source, return_tensors="pt", return_token_type_ids=False)
        labels = torch.tensor([tokenizer(text_target=target).input_ids])
        scores.append(-model.eval()(**inputs, labels=labels).loss.item() * labels.shape[1])
        tokens = model.generate(**inputs, max_length=7)[0, 1:]
        texts.append(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))
    return texts, pytest.approx(scores, rel=1e-3, abs=1e-4)


def our_results(model):
    return model.predict(INPUTS, max_length=6), model.score(INPUTS, TARGETS)[0]


@pytest.mark.parametrize(("family", "device", "rank"), CASES)
def test_it_trains_packed_and_its_export_agrees(family, device, rank, model_hub, tmp_path, poptorch):
    folder = tokenizers.write_folder(tmp_path / "published", TOKENIZERS[family], "both")
    theirs = networks.save_model(family, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model_hub.publish("someone/model", folder)
    model = ipu_t5.Model(
        tmp_path / "run",
        "someone/model",
        estimator=runs.cpu() if device == "cpu" else runs.ipu(layers_per_ipu=[2, 2]),
        lora=rank and ipu_t5.LoRA(rank, targets="all-linear"),
        optimizer="adamw",
        learning_rate_schedule=0.02,
        batch_size=2,
        sequence_length=24,
        pack=True,
    )
    _, before = their_results(theirs, tokenizer)
    assert model.score(INPUTS, TARGETS)[0] == before

    history = model.train(ipu_t5.Dataset(PAIRS * 4), 20 if device == "cpu" else 3)
    assert history[0]["examples"] > 2
    texts, scores = our_results(model)
    assert sum(scores) > sum(before.expected)
    export = model.export(tmp_path / "export")
    trained = transformers.AutoModelForSeq2SeqLM.from_pretrained(export)
    expected_texts, expected_scores = their_results(trained, transformers.AutoTokenizer.from_pretrained(export))
    assert scores == expected_scores == our_results(tiny.model(tmp_path / "reader", None, export))[1]
    if not rank:  # It has learnt to write words and to stop. Random ids needn't be any text.
        assert texts == expected_texts and set(texts) & set(TARGETS)
        return
    peft = pytest.importorskip("peft")
    adapter = model.export(tmp_path / "adapter", adapter=True)
    adapted = peft.PeftModel.from_pretrained(theirs, adapter)
    assert scores == their_results(adapted.base_model.model, tokenizer)[1]
    assert our_results(tiny.model(tmp_path / "reader", None, adapter))[0] == texts
