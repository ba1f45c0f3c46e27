"""`check`, the warnings about cut and lost text, and vocabulary repair."""

import dataclasses
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import ipu_t5
from ipu_t5 import TextPolicy, UserError
from ipu_t5.checkpoints.tokenizer_files import read_sentencepiece, read_vocabulary
from tests import seqio_tasks, tiny

TRAIN = [
    ("red cat", "red"),
    ("red cat", "red"),
    ("red cat", "blue"),
    ("dog " * 9 + "runs", "red"),
    ("bird < {cat}", "blue"),
    ("green  cat\nsleeps", "red"),
    ("", "red"),
    ("cat < dog", "red"),
]
REPAIR, AS_IT_IS = TextPolicy(repair_vocabulary=True), TextPolicy(repair_vocabulary=False)


@pytest.fixture(params=["add_task", "plain seqio"])
def flawed(request, pieces):
    if request.param == "add_task":
        return ipu_t5.add_task("flawed", {"train": TRAIN, "validation": TRAIN}, missing="empty").name
    return seqio_tasks.register("flawed", seqio_tasks.from_generator(TRAIN), seqio_tasks.t5_style(pieces)).name


def test_check_finds_each_flaw_and_writes_nothing(make_model, flawed):
    model = make_model(sequence_length={"inputs": 10, "targets": 4}, text_policy=AS_IT_IS)
    train, validation = report = model.check(flawed)
    assert (train.task, train.split, train.rows, validation.split) == ("flawed", "train", 8, "validation")
    assert (train.inputs.percentiles[100], train.inputs.cut, train.inputs.empty) == (11, 1, 1)
    assert train.targets.percentiles == {50: 2, 90: 2, 99: 2, 100: 2}
    assert {character: found.rows for character, found in train.inputs.lost_characters.items()} == {
        "<": 2,
        "{": 1,
        "}": 1,
        "\n": 1,
    }
    assert train.inputs.lost_spaces == (1, "green  cat\nsleeps")
    assert (train.duplicates, train.conflicts, train.also_in_train) == ((1, "red cat"), (1, "red cat"), None)
    assert validation.also_in_train.rows == 7
    assert train.labels == {"red": 6, "blue": 2}
    assert train.examples[0] == ("red cat", "red")
    assert "! 1 inputs would be cut at 10. A length of 11 would hold them all." in str(report)
    assert "! 1 inputs lose '\\n', as in 'green  cat\\nsleeps'" in str(report)
    assert not model.model_dir.exists()


def test_check_samples_all_through_a_sorted_file_and_measures_packing(make_model):
    ipu_t5.add_task("sorted", {"train": [("red cat runs", word) for word in ("red", "blue") for _ in range(500)]})
    (report,) = make_model(sequence_length={"inputs": 16, "targets": 8}).check("sorted", max_examples=100)
    assert (report.rows, report.rows_read, report.labels) == (1000, 100, {"red": 50, "blue": 50})
    assert report.packing == (0.25, 1.0)


def test_each_job_warns_once_and_strict_refuses(make_model, flawed, capsys):
    model, strict = (
        make_model(sequence_length=10, text_policy=AS_IT_IS),
        make_model("strict", sequence_length=10, text_policy=TextPolicy(True, False)),
    )
    sources, targets = zip(*TRAIN)
    jobs = [
        lambda model: model.train(flawed, 1 + len(list(model.model_dir.glob("model*")))),
        lambda model: model.eval(flawed),
        lambda model: model.predict(sources, max_length=1),
        lambda model: model.score(sources, targets),
    ]
    for job in jobs:
        job(model), job(model)
        said = capsys.readouterr().err
        assert said.count("1 of 8 inputs are cut to 10 tokens (a sequence_length of 11") == 1
        assert said.count("3 of 8 inputs have characters that the vocabulary loses: '<'") == 1
        with pytest.raises(UserError, match=r"1 of 8 inputs are cut.*turn off strict"):
            job(strict)
    assert not strict.model_dir.exists()


def test_sentinels_arent_lost_text(make_model):
    model = make_model(text_policy=TextPolicy(strict=True))
    assert len(model.predict(["<extra_id_0> red <extra_id_1> cat"], max_length=1)) == 1
    with pytest.raises(UserError, match="loses: '"):
        model.predict(["red<extra_id_0>"])


def test_unsupervised_text_is_checked_and_repaired(make_model, tmp_path):
    (tmp_path / "book.txt").write_text("red cat < {dog} runs here " * 40)
    ipu_t5.add_unsupervised_task("book", {"train": tmp_path / "book.txt"})
    (report,) = make_model(text_policy=AS_IT_IS).check("book")
    assert set(report.inputs.lost_characters) == set("<{}") and report.inputs.percentiles[100] == 16
    with pytest.raises(UserError, match="passages have characters that the vocabulary loses: '<'"):
        make_model(text_policy=TextPolicy(strict=True, repair_vocabulary=False)).train("book", 1)
    model = make_model(text_policy=TextPolicy(strict=True))
    model.train("book", 1)
    assert read_vocabulary(model.model_dir / "model.ckpt-1").added_pieces == list("<{}")


@pytest.mark.parametrize("objective", ["prefix_lm", "iid_denoising"])
def test_generated_targets_are_made_to_fit(make_model, tmp_path, objective):
    (tmp_path / "book.txt").write_text(" ".join(source for source, _ in tiny.pairs(300)), encoding="utf-8")
    ipu_t5.add_unsupervised_task("book", {"train": tmp_path / "book.txt"}, objective=objective)
    words = sum(len(source.split()) for source, _ in tiny.pairs(300))
    (report,) = make_model(sequence_length={"inputs": 200, "targets": 40}).check("book")
    assert report.targets.percentiles[50] < 30 and report.rows >= words // 70


def test_repair_follows_changed_data_and_composes_accents(make_model):
    for steps, target in enumerate(["{", "{} cafe\u0301"], start=1):
        ipu_t5.add_task("growing", {"train": [("red", target)]})
        model = make_model(text_policy=TextPolicy(strict=True, repair_vocabulary=True))
        model.train("growing", steps)
    assert read_vocabulary(model.model_dir / "model.ckpt-2").added_pieces == ["{", "f", "}", "é"]


def test_a_sample_repeats_no_row(make_model):
    ipu_t5.add_task("unique", {"train": [(str(number), "red") for number in range(1011)]})
    assert make_model().check("unique", max_examples=1010)[0].duplicates is None


def test_ranking_refuses_words_that_cant_be_the_labels(make_model):
    ipu_t5.add_task("no_labels", {"validation": [("red", "cat"), ("blue", "dog")]})
    with pytest.raises(UserError, match="no training split whose targets look like labels"):
        make_model().eval("no_labels", rank_labels=True)
    with pytest.raises(UserError, match="Use words such as 'cat'"):
        make_model().eval("no_labels", rank_labels=["Cat", "Dog"])


def test_exact_match_minds_newlines_but_not_runs_of_spaces():
    postprocess = ipu_t5.add_task("spaces", {"train": TRAIN[:1]}).postprocess_fn
    assert postprocess(" a \xa0b\r\n\tc ") == "a b\n\tc"


def test_ranking_picks_the_label_with_the_best_score(make_model):
    words = ["blue", "cat", "red"]
    pairs = [(source, words[index % 3]) for index, (source, _) in enumerate(tiny.pairs(12))]
    ipu_t5.add_task("labels", {"train": pairs, "validation": pairs})
    model = make_model()
    scores = torch.tensor(model.score([source for source, _ in pairs], words * 12)[0]).view(12, 3)
    (result,) = model.eval("labels", rank_labels=True)
    picked = (model.model_dir / "validation_eval" / "labels_0_predictions").read_text().split()
    assert picked == [words[index] for index in scores.argmax(1)]
    assert result["accuracy"] == pytest.approx(100 * sum(p == t for p, (_, t) in zip(picked, pairs)) / 12)
    assert model.eval("labels", rank_labels=["cat"])[0]["accuracy"] == pytest.approx(100 / 3)


def test_a_mixture_reports_its_shares_and_epochs_across_resumes(make_model, capsys):
    ipu_t5.add_task("long", {"train": [("red cat", "red")] * 400})
    ipu_t5.add_task("short", {"train": [("red", "red")] * 10})
    seqio_tasks.mixture("uneven", [("long", 3), ("short", 1)])
    history = make_model(batch_size=50).train("uneven", 1) + make_model(batch_size=50).train("uneven", 2)
    long = sum(record["tokens"] for record in history) - 4 * 100
    said = capsys.readouterr().err
    assert "Mixing long 75.0%, short 25.0%." in said
    assert [line.split() for line in said.splitlines()[-2:]] == [
        ["long", "75.0%", f"{long}.0%", f"{long / 400:.2f}"],
        ["short", "25.0%", f"{100 - long}.0%", f"{(100 - long) / 10:.2f}"],
    ]


@pytest.mark.parametrize("architecture", [tiny.T5_1_0, tiny.T5_1_1], ids=["tied", "untied"])
@pytest.mark.slow
@pytest.mark.host
def test_repair_grows_the_embeddings_and_survives_resume_and_export(make_model, pieces, architecture):
    original = read_sentencepiece(pieces)
    pairs = [("red", "{cat}"), ("dog", "red < blue\n\tcat²")]
    ipu_t5.add_task("symbols", {"train": pairs})
    spec = dataclasses.replace(architecture, vocab_size=original.size + 2)
    settings = {"text_policy": REPAIR, "learning_rate_schedule": 0.03, "dropout_rate": 0.0}
    make_model("parts", spec, **settings).train("symbols", 30)
    models = [make_model(name, spec, **settings) for name in ("whole", "parts")]
    for model in models:
        model.train("symbols", 90)
    whole, parts = (load_file(model.model_dir / "model.ckpt-90" / "model.safetensors") for model in models)
    torch.testing.assert_close(whole, parts, atol=0, rtol=0)
    assert len(whole["shared.weight"]) == 256

    folder = models[1].export()
    assert read_vocabulary(models[1].model_dir / "export-90").sentinel_ids == original.sentinel_ids
    assert ipu_t5.Model(models[1].model_dir).predict(["red", "dog"]) == [target for _, target in pairs]
    models[1].predict(["dog"], models[1].model_dir / "out", json_lines=True)
    assert json.loads((models[1].model_dir / "out-90").read_text(encoding="utf-8")) == pairs[1][1]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    output = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).generate(
        **tokenizer("dog", return_tensors="pt")
    )
    assert tokenizer.decode(output[0], skip_special_tokens=True) == pairs[1][1]


def test_a_run_can_be_repaired_midway(make_model, task, pieces):
    spec = dataclasses.replace(tiny.T5_1_0, vocab_size=read_sentencepiece(pieces).size)
    make_model(model_spec=spec).train(task, 1)
    ipu_t5.add_task("braces", {"train": [("red", "{}")], "validation": [("red", "{}")]})
    model = make_model(model_spec=spec, text_policy=REPAIR)
    model.train("braces", 2)
    assert [result["step"] for result in model.eval("braces", "all", max_length=2)] == [0, 1, 2]
    assert not model.check("braces")[0].targets.lost_characters
