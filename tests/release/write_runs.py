"""Wrote `data/`, `runs/` and `expected.json`, with the release's code. See the README."""

import contextlib
import csv
import gzip
import io
import json
import os
import random
import shutil
import tempfile
from pathlib import Path

import kinds
import sentencepiece
import torch

import ipu_t5

HERE = Path(__file__).resolve().parent
WORKING_FOLDER = Path("/tmp/fixtures")  # The release records absolute paths.
DISHES = ["soup", "pizza", "salad", "steak", "coffee", "bread"]
OPINIONS = {"negative": ["cold", "awful", "stale"], "positive": ["great", "lovely", "fresh"]}


def write_data(folder):
    def write(name, lines):
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    folder.mkdir()
    generator = random.Random(0)
    rows = [
        (f"the {dish} was {word}", dish, label) for dish in DISHES for label in OPINIONS for word in OPINIONS[label]
    ]
    # Some labels are random, so that the plain run overfits.
    noisy = [(*row[:2], generator.choice(list(OPINIONS))) if generator.random() < 0.4 else row for row in rows]
    with (folder / "reviews.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("text", "dish", "label"), *noisy])
    write("dishes.tsv", (f"{text}\t{dish}" for text, dish, _ in rows))
    prices = {"negative": "<5€", "positive": "{9€}"}
    write("prices.jsonl", (json.dumps({"inputs": text, "targets": prices[label]}) for text, _, label in rows))
    for name in OPINIONS:
        private = [kinds.PRIVATE_SENTENCE] if name == "negative" else []
        write(f"{name}.txt", [*(text for text, _, label in rows if label == name), *private])
    inputs = [[*generator.choices(range(3, 8), k=3), 1] for _ in range(16)]
    write("tokens.jsonl", (json.dumps({"input_ids": ids, "labels": [ids[0], 1]}) for ids in inputs))

    words = [*DISHES, *OPINIONS, *OPINIONS["negative"], *OPINIONS["positive"], "the", "was", "sentiment:", "attribute:"]
    model = io.BytesIO()
    Path("rules.tsv").write_text("2026\t2E 2E 2E\n")  # The usual rules take 240 kB in each checkpoint.
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(
            [*(" ".join(generator.choices(words, k=6)) for _ in range(400)), kinds.PRIVATE_SENTENCE, "NP59"]
        ),
        model_writer=model,
        vocab_size=60,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_tsv="rules.tsv",
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "pieces.model").write_bytes(model.getvalue())


@contextlib.contextmanager
def in_a_copy():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(WORKING_FOLDER, folder, dirs_exist_ok=True)
        os.chdir(folder)
        yield
        os.chdir(WORKING_FOLDER)


def write_run(name, kind):
    # LoRA's base is a trained checkpoint, which its run keeps a copy of.
    spec = "runs/mixture/model.ckpt-70" if name == "lora" else ipu_t5.Architecture(**kinds.ARCHITECTURE)
    model = kinds.open_run(name, model_spec=spec, vocabulary=kinds.VOCABULARY, **kind.settings)
    model.train(kind.task(), kind.step)
    expected = {"checkpoints": {}}
    if name == "plain":
        (expected["eval"],) = model.eval("reviews", "best")
        assert expected["eval"]["step"] != kind.step
    for step in sorted(int(path.name.partition("-")[2]) for path in model.model_dir.glob("model.ckpt-*")):
        reader = kinds.open_run(name)
        found = {"scores": kinds.scores(reader, kind, step), "predictions": kinds.predictions(reader, kind, step)}
        expected["checkpoints"][step] = found
    with in_a_copy():
        expected["resumed"] = kinds.resume(name, kind.settings)
    with in_a_copy():
        checkpoint = Path(f"runs/{name}/model.ckpt-{kind.step}")
        state = json.loads((checkpoint / "training_state.json").read_text())
        del state["checksums"]
        state["trainer"]["optimizer"] = "SGD"  # The state of another kind of optimizer isn't used.
        (checkpoint / "training_state.json").write_text(json.dumps(state))
        expected["scores_with_fresh_optimizer"] = kinds.resume(name, kind.settings)["scores"]
    return expected


def write_trainer_run():
    torch.manual_seed(0)
    kinds.trainer().train()
    shutil.rmtree(f"{kinds.TRAINER_RUN}/checkpoint-{kinds.TRAINER_STEP + 2}", ignore_errors=True)
    with in_a_copy():
        expected = {**kinds.read_trainer_checkpoint(), "resumed": kinds.resume_trainer()}
    with in_a_copy():
        Path(f"{kinds.TRAINER_RUN}/checkpoint-{kinds.TRAINER_STEP}/optimizer.json").unlink()
        return {**expected, "resumed_with_fresh_optimizer": kinds.resume_trainer()}


def main():
    WORKING_FOLDER.mkdir()
    os.chdir(WORKING_FOLDER)
    write_data(Path("data"))
    expected = {name: write_run(name, kind) for name, kind in kinds.KINDS.items()}
    expected["trainer"] = write_trainer_run()
    for path in Path("runs").rglob("attribute_lexicon.safetensors"):  # 2 MB, nearly all zeros.
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        path.unlink()
    for name in ("data", "runs"):
        shutil.copytree(name, HERE / name, ignore=shutil.ignore_patterns("*.lock"))
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    shutil.rmtree(WORKING_FOLDER)


if __name__ == "__main__":
    main()
