"""What the trainer does when it isn't told: the order of rows, the precision, and what it saves for sharing."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.trainer import tiny_models


def files_naming(place, folder):
    return [file.name for file in folder.iterdir() if file.is_file() and str(place).encode() in file.read_bytes()]


def test_rows_sorted_by_label_are_shuffled(make):
    rows, labels = sorted(tiny_models.dataset("bert", 300), key=lambda row: int(row["labels"])), []

    def collate(examples):
        labels.append({int(example["labels"]) for example in examples})
        return transformers.default_data_collator(examples)

    make("bert", train_dataset=rows, data_collator=collate, per_device_train_batch_size=10, max_steps=1).train()
    assert labels[-1] == {0, 1, 2}


@pytest.mark.parametrize("kind", ["t5", "bert"])
def test_a_cpu_predicts_in_float32_even_from_bfloat16_weights(make, kind):
    rows, reference = tiny_models.dataset(kind, 3), tiny_models.model(kind).bfloat16().float().eval()
    predictions = make(kind, model=tiny_models.model(kind).bfloat16(), fp32=False).predict(rows).predictions
    with torch.no_grad():
        expected = reference(**transformers.default_data_collator(rows)).logits
    np.testing.assert_allclose(predictions, expected, atol=1e-5)


def test_a_saved_model_and_its_card_hold_no_absolute_path(make, tmp_path, pieces):
    base = tmp_path / "base"
    tiny_models.model("t5", id2label={0: "/usr", 1: "/"}).save_pretrained(base)
    (base / "spiece.model").write_bytes(pieces.read_bytes())
    trainer = make(
        "t5",
        model=transformers.T5ForConditionalGeneration.from_pretrained(base),
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
        config={"executable_cache_dir": str(tmp_path / "cache")},
        resume_from_checkpoint=str(base),
    )
    trainer.save_model()
    trainer.create_model_card(finetuned_from=str(base), dataset=str(tmp_path / "rows.csv"))
    assert files_naming(tmp_path, tmp_path / "run") == []
    assert "rows.csv" in (tmp_path / "run" / "README.md").read_text()
    assert transformers.AutoConfig.from_pretrained(tmp_path / "run").id2label == {0: "/usr", 1: "/"}
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run")("red") == trainer.processing_class("red")


def test_a_saved_adapter_names_its_base_by_a_relative_path(make, tmp_path):
    peft = pytest.importorskip("peft")
    tiny_models.model("t5").save_pretrained(tmp_path / "base")
    base = transformers.T5ForConditionalGeneration.from_pretrained(str(tmp_path / "base"))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=2))
    trainer = make("t5", model=model, max_steps=1, save_strategy="epoch")
    trainer.train()
    trainer.save_model()
    assert files_naming(tmp_path, tmp_path / "run") == []
    assert json.loads((tmp_path / "run" / "adapter_config.json").read_text())["base_model_name_or_path"] == "../base"
    assert isinstance(peft.AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "run" / "checkpoint-1"), peft.PeftModel)
