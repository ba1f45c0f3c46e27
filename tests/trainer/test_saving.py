"""`save_model`, the model card and the metrics files destroy nothing of the user's."""

import errno
import json
import shutil

import pytest
import transformers

from ipu_t5 import UserError
from tests.conftest import ROOT
from tests.trainer import tiny_models


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".training.lock"}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "pytorch_model.bin", "adapter_config.json"])
def test_a_foreign_file_is_replaced_only_on_request(make, tmp_path, name):
    trainer = make("t5")
    (tmp_path / "run" / name).write_text("{}")
    for call in (trainer.save_model, trainer.train):
        with pytest.raises(UserError, match=f"{name}.*overwrite_output_dir"):
            call()
    assert contents(tmp_path / "run") == {name: b"{}"} and trainer.state.global_step == 0
    make("t5", overwrite_output_dir=True).save_model()
    assert b"{}" not in contents(tmp_path / "run").values()


def test_its_own_files_are_replaced_until_they_are_edited(make, tmp_path):
    make("t5").save_model()
    make("vit").save_model()
    config = tmp_path / "run/config.json"
    assert json.loads(config.read_text())["model_type"] == "vit"
    config.write_text(config.read_text().replace("LABEL_0", "cat"))
    with pytest.raises(UserError, match=r"config\.json"):
        make("vit").save_model()


def test_a_model_that_the_release_saved_is_replaced(make, tmp_path):
    released = ROOT / "tests/release/runs/trainer/checkpoint-16"
    shutil.copytree(released, tmp_path / "run", ignore=shutil.ignore_patterns("optimizer.*"))
    make("vit").save_model()
    assert transformers.AutoConfig.from_pretrained(tmp_path / "run").model_type == "vit"
    shutil.copytree(released, tmp_path / "checkpoint-16")
    with pytest.raises(UserError, match=r"model\.safetensors"):
        make("vit").save_model(tmp_path / "checkpoint-16")


@pytest.mark.parametrize("gives_tokenizer", [True, False])
def test_a_script_may_save_parts_by_itself(make, tmp_path, pieces, gives_tokenizer):
    (tmp_path / "spiece.model").write_bytes(pieces.read_bytes())
    tokenizer = transformers.T5Tokenizer.from_pretrained(tmp_path)
    trainer = make("t5", max_steps=1, processing_class=tokenizer if gives_tokenizer else None)
    trainer.data_collator = transformers.default_data_collator
    tokenizer.save_pretrained(tmp_path / "run"), trainer.model.config.save_pretrained(tmp_path / "run")
    tokenizer("red", truncation=True, max_length=4)
    trainer.train()
    trainer.model.save_pretrained(tmp_path / "run")
    trainer.save_model()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run")("red") == tokenizer("red")


def test_a_failed_save_leaves_the_earlier_model(make, tmp_path):
    class Processor:
        def save_pretrained(self, folder):
            raise OSError(errno.ENOSPC, "No space left on device")

    make("t5").save_model()
    before = contents(tmp_path / "run")
    with pytest.raises(UserError, match=f"{tmp_path}.*No space left"):
        make("vit", processing_class=Processor()).save_model()
    assert contents(tmp_path / "run") == before


def test_several_adapters_and_their_card(make, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny_models.model("t5"), peft.LoraConfig(r=2))
    model.add_adapter("second", peft.LoraConfig(r=2))
    trainer = make("t5", model=model, max_steps=1)
    trainer.save_model(), trainer.train(), trainer.save_model(), trainer.create_model_card(), trainer.save_model()
    assert (tmp_path / "run/second/adapter_model.safetensors").exists()
    assert "learning_rate: 0.01" in (tmp_path / "run/README.md").read_text()


def test_an_edited_card_is_kept(make, tmp_path):
    trainer = make("vit")
    trainer.create_model_card(), trainer.create_model_card(model_name="Second")
    card = tmp_path / "run/README.md"
    card.write_text(edited := card.read_text().replace("# Second", "# Mine"))
    trainer.create_model_card(model_name="Third")
    assert "# Mine" in edited and card.read_text() == edited
    assert "# Third" in (tmp_path / "run/README.generated.md").read_text()


def test_names_and_values_stay_text(make, tmp_path, capsys):
    results = iter([{"a|b": "x|\ny"}, {"other": 1}])
    trainer = make("vit", compute_metrics=lambda _: next(results), eval_strategy="epoch")
    trainer.train(), trainer.create_model_card()
    rows = [line for line in (tmp_path / "run/README.md").read_text().splitlines() if line.startswith("|")]
    assert [row.replace(r"\|", "").count("|") for row in rows] == [7] * 4
    trainer.save_metrics("../outside", {"x": 1})
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    trainer.log_metrics("\x1b[2J", {"\x1b[31m": "\x1b[0m"})
    assert "\x1b" not in capsys.readouterr().out


def test_a_file_that_holds_no_metrics_is_not_replaced(make, tmp_path):
    trainer = make("vit")
    (tmp_path / "run/all_results.json").write_text("[1, 2]")
    with pytest.raises(UserError, match=r"all_results\.json"):
        trainer.save_metrics("eval", {"x": 1})
    assert (tmp_path / "run/all_results.json").read_text() == "[1, 2]"
    assert json.loads((tmp_path / "run/eval_results.json").read_text()) == {"x": 1}
