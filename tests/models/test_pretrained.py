"""Real models, against Transformers and against values computed with it."""

import pytest
import seqio
import torch
import transformers

import ipu_t5
from ipu_t5.checkpoints.locate import locate_checkpoint
from ipu_t5.checkpoints.weights import read_network
from ipu_t5.core.batch import Example
from tests.models.reference import our_logits, their_outputs

pytestmark = pytest.mark.pretrained

FLOAT32 = ipu_t5.TorchEstimator("cpu", "float32")
TEXTS = [
    "translate English to German: The house is wonderful, and the garden is large.",
    "cola sentence: The course is jumping well.",
    "Answer the question: what is the capital of France?",
]


def generate(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    outputs = model.generate(**tokenizer(TEXTS, padding=True, return_tensors="pt"), max_new_tokens=20)
    return tokenizer, model, tokenizer.batch_decode(outputs, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
@pytest.mark.slow
@pytest.mark.host
def test_logits_and_greedy_text_match_transformers_both_ways(name, tmp_path):
    tokenizer, theirs, expected = generate(name)
    examples = [Example(*(torch.tensor(tokenizer(t).input_ids).numpy() for t in pair)) for pair in zip(TEXTS, expected)]
    with torch.no_grad():
        logits = torch.cat([output.logits[0] for output in their_outputs(theirs, examples)])
    found = our_logits(read_network(locate_checkpoint(name).folder), examples)
    torch.testing.assert_close(found, logits, atol=1e-4, rtol=0)
    assert ipu_t5.Model(tmp_path / "run", name, estimator=FLOAT32).predict(TEXTS, max_length=20) == expected

    theirs.save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "saved")
    model = ipu_t5.Model(tmp_path / "run", tmp_path / "saved", estimator=FLOAT32)
    assert model.predict(TEXTS, max_length=20) == expected
    assert generate(model.export())[2] == expected


def test_with_no_model_training_starts_from_t5_small(tmp_path, capsys):
    (record,) = ipu_t5.Model(tmp_path, batch_size=2, estimator=FLOAT32).train("normalize_dates", 1)
    assert " from google-t5/t5-small" in capsys.readouterr().err
    assert record["step"] == 1
    assert ipu_t5.Model(tmp_path, estimator=FLOAT32).predict(TEXTS[1:2], checkpoint_steps=0) == ["acceptable"]


def test_to_seqio_alone_our_tasks_have_t5s_vocabulary():
    task = ipu_t5.add_task("for_seqio", {"train": [(TEXTS[0], "Łódź <extra_id_0>")]})
    (example,) = seqio.get_mixture_or_task("for_seqio").get_dataset({"inputs": 64, "targets": 64}).as_numpy_iterator()
    assert (
        example["inputs"].tolist()
        == transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")(TEXTS[0]).input_ids
    )
    assert example["targets"][-2:].tolist() == [32099, 1]
    assert task.output_features["targets"].vocabulary.vocab_size == 32100


@pytest.mark.slow
@pytest.mark.usefixtures("data_dir")
def test_untuned_t5_small_gets_330_of_408_on_mrpc(tmp_path):
    (result,) = ipu_t5.Model(tmp_path, "google-t5/t5-small", estimator=FLOAT32).eval("glue_mrpc")
    assert result["accuracy"] == pytest.approx(100 * 330 / 408)
    assert result["f1"] == pytest.approx(86.78, abs=0.005)
