"""The examples, from their command lines, on a little data. docs/trainer.md has the results of longer runs."""

import json
import runpy
import sys

import numpy as np
import pytest

from ipu_t5.trainer import IPUSeq2SeqTrainer
from tests.conftest import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.pretrained]


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_script(name, flags):
        monkeypatch.setattr(sys, "argv", [name, *flags.split()])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return run_script


def results(folder):
    assert {"README.md", "model.safetensors", "ipu_config.json"} <= {path.name for path in folder.iterdir()}
    return json.loads((folder / "eval_results.json").read_text())


@pytest.mark.parametrize("name, metric", [("translation.py", "eval_bleu"), ("summarization.py", "eval_rouge1")])
def test_text(run, tmp_path, name, metric):
    row = {"en": "The house is wonderful.", "de": "Das Haus ist wunderbar."}
    row.update(
        article="The council met on Monday. It voted to build a bridge.", highlights="Council voted on a bridge."
    )
    (tmp_path / "rows.jsonl").write_text(json.dumps(row) + "\n")
    files = "--train_file rows.jsonl --validation_file rows.jsonl --output_dir out"
    run(name, f"{files} --max_steps 1 --max_target_length 16 --save_strategy no")
    assert results(tmp_path / "out")[metric] > 30


def test_text_is_not_cut_to_a_default_length(run, tmp_path, monkeypatch):
    monkeypatch.setattr(IPUSeq2SeqTrainer, "train", lambda self, **_: sys.exit(self.train_dataset))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"article": "house " * 600, "highlights": "house " * 70}) + "\n")
    with pytest.raises(SystemExit) as stopped:
        run("summarization.py", "--train_file rows.jsonl --validation_file rows.jsonl --output_dir out")
    (row,) = stopped.value.code
    assert row["attention_mask"].sum() > 600 and (row["labels"] != -100).sum() > 70


def test_images(run, tmp_path):
    pytest.importorskip("PIL")
    run("make_data.py", "digits data")
    for folder in (tmp_path / "data").glob("*/*"):
        for path in sorted(folder.iterdir())[2 if folder.name in "01" else 0 :]:
            path.unlink()
    run("image_classification.py", "--data_dir data --output_dir out --image_size 32 --max_steps 1 --save_strategy no")
    assert results(tmp_path / "out")["eval_loss"] < 2
    assert json.loads((tmp_path / "out" / "config.json").read_text())["id2label"] == {"0": "0", "1": "1"}


def test_audio(run, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    for split in ("train", "validation"):
        for label, pitch in (("low", 0.05), ("high", 0.4)):
            (tmp_path / "data" / split / label).mkdir(parents=True)
            soundfile.write(tmp_path / "data" / split / label / "tone.wav", np.sin(pitch * np.arange(3000)) / 2, 22050)
    recipe = "--keep_layers 1 --max_length_seconds 0.2 --per_device_train_batch_size 2 --learning_rate 3e-4"
    run("audio_classification.py", f"--data_dir data --output_dir out {recipe} --max_steps 5 --save_strategy no")
    assert results(tmp_path / "out")["eval_accuracy"] == 1


def test_reranking(run, tmp_path, capsys):
    rows = ["qtext,label,atext", "Who wrote Hamlet?,1,Shakespeare wrote Hamlet.", "Who wrote Hamlet?,0,It rained."]
    (tmp_path / "rows.csv").write_text("\n".join(rows))
    (tmp_path / "train.csv").write_text("\n".join([rows[0], *(f"{row} {n}" for row in rows[1:] for n in range(3))]))
    run("reranking.py", "--train_file train.csv --test_file rows.csv --output_dir out --steps 1")
    assert "Fine-tuned, on 1 queries: map 100.0, mrr 100.0, ndcg@10 100.0" in capsys.readouterr().out
