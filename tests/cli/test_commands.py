"""The commands, and how their flags, gin and a run's operative config combine."""

import json
import re
import sys

import gin
import pytest
import torch
from safetensors.torch import load_file

import ipu_t5
from ipu_t5 import Model
from ipu_t5.schedules import LinearDecay, LinearWarmup
from tests import tiny


@pytest.fixture
def tiny_flags(pieces, tmp_path):
    for split, count in [("train", 40), ("validation", 5)]:
        lines = "".join(f"{source}\t{target}\n" for source, target in tiny.pairs(count))
        (tmp_path / f"{split}.tsv").write_text(lines, encoding="utf-8")
    return [
        *("--gin_file", "examples/own_tsv.gin", "--gin_file", "models/random_tiny.gin"),
        *("--gin_param", f"Model.vocabulary = {str(pieces)!r}", "--gin_param", "Architecture.vocab_size = 192"),
        *("--sequence_length", 12, "--batch_size", 4, "--model_dir", "run"),
    ]


def weights(folder):
    return load_file(folder / "model.safetensors")


def test_every_command(command, tiny_flags, tmp_path):
    command("train", *tiny_flags, "--steps", 2)
    result = json.loads(command("eval", "--model_dir", "run"))
    assert result == {"step": 2, "task": "own_tsv", "accuracy": 0, "also_in_train": 5}
    (tmp_path / "in.txt").write_text("red\n\ncat\n")
    expected = Model("run", sequence_length=12).predict(["red", "", "cat"], beam_size=4)
    beam = ["--model_dir", "run", "--input_file", "in.txt", "--gin_file", "decoding/beam_search.gin"]
    assert command("predict", *beam).splitlines() == expected
    assert command("predict", *beam, "--output_file", "out") == ""
    assert (tmp_path / "out-2").read_text(encoding="utf-8").splitlines() == expected
    assert len(command("score", "--model_dir", "run", "--input_file", "in.txt", "--target_file", "in.txt").split()) == 3
    assert len(command("score", "--model_dir", "run").split()) == 5
    exported = command("export", "--model_dir", "run").strip()
    command("finetune", "--model_dir", "next", "--task", "own_tsv", "--steps", 1, "--pretrained_model_dir", exported)
    assert (tmp_path / "next" / "model.ckpt-1").is_dir()
    assert "glue_mrpc_v002" in command("tasks")


def test_a_spreadsheet_needs_no_python(command, make_model, tmp_path):
    rows = "".join(
        f'{index};"{source}";{tiny.WORDS[index % 2]}\r\n' for index, (source, _) in enumerate(tiny.pairs(20))
    )
    (tmp_path / "my reviews.csv").write_text(f"Id;Review;Label\r\n{rows}", encoding="utf-16")
    flags = ["--train_file", "my reviews.csv", "--inputs", "red {review} <", "--targets", "label"]
    flags += ["--validation_size", 0.25, "--model_spec", make_model("start").export()]
    cutting = [*flags, "--sequence_length", 4, "--model_dir", "cut", "--steps", 1, "--strict"]
    flags += ["--sequence_length", 12]
    report = command("check", *flags)
    assert "my_reviews, train: 15 rows" in report and "training will add to the vocabulary: '<'" in report
    assert "strict" in command("train", *cutting, status=2)
    command("train", *flags, "--model_dir", "run", "--steps", 1, "--strict", "--repair_vocabulary")
    assert "lose '<'" not in command("check", "--model_dir", "run")
    assert json.loads(command("eval", "--model_dir", "run", "--rank_labels"))["task"] == "my_reviews"
    assert len(command("score", "--model_dir", "run").split()) == 5
    assert len(command("score", "--model_dir", "run", "--validation_file", "my reviews.csv").split()) == 20
    assert (
        command("predict", "--model_dir", "run", "--input_file", "my reviews.csv", "--inputs", "review").count("\n")
        == 20
    )


def test_predict_takes_the_readers_options(command, make_model, tmp_path):
    model = make_model()
    (tmp_path / "in.txt").write_text("Łódź cat\n", encoding="cp1250")
    flags = ["--model_dir", "new", "--model_spec", model.export(), "--input_file", "in.txt", "--max_length", 3]
    printed = command("predict", *flags, "--encoding", "cp1250", "--json_lines")
    assert [json.loads(printed)] == model.predict(["Łódź cat"], max_length=3)


@pytest.mark.usefixtures("tiny_flags")
def test_a_run_made_in_python_is_repeated_from_its_record(command, make_model, tmp_path):
    ipu_t5.add_task("its_mine", {"train": "train.tsv"})
    settings = {
        "pack": True,
        "seed": 7,
        "dropout_rate": 0.2,
        "variable_filter": r"block\.\d|'",
        "optimizer": ipu_t5.AdamW(betas=(0.8, 0.9)),
        "objective": ipu_t5.Objective(label_smoothing=0.1),
        "learning_rate_schedule": [0.01, LinearWarmup(2), LinearDecay(2), LinearDecay(3)],
    }
    make_model("first", tiny.T5_1_1, **settings).train("its_mine", 4)
    ipu_t5.add_task("its_mine", {"train": [("something", "else")]})
    command("train", "--gin_file", "first/operative_config.gin", "--model_dir", "second")
    first, second = (weights(tmp_path / name / "model.ckpt-4") for name in ("first", "second"))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_a_users_module_and_its_bindings_are_recorded(command, tiny_flags, tmp_path):
    (tmp_path / "colour_tasks.py").write_text(
        "import gin, ipu_t5\n"
        "@gin.configurable\n"
        "def colour_task(colour='red'):\n"
        "    return ipu_t5.add_task('colours', {'train': [(colour, colour)]})\n"
    )
    bindings = ["COLOUR = 'blue'", "colour_task.colour = %COLOUR", "Model.train.mixture_or_task_name = @colour_task()"]
    flags = [f"--gin_param={binding}" for binding in bindings]
    command("train", *tiny_flags, "--module_import", "colour_tasks", *flags, "--steps", 1)
    record = (tmp_path / "run" / "operative_config.gin").read_text().splitlines()
    assert {"import colour_tasks", *bindings[:2], "Model.train.mixture_or_task_name = 'colours'"} <= set(record)


def test_a_setting_that_gin_cant_write_stops_a_repeat_but_not_inference(command, make_model, task, tmp_path):
    make_model(learning_rate_schedule=lambda step: 0.5).train(task, 1)
    assert "Model.learning_rate_schedule needs a value" in command(
        "train", "--model_dir", "run", "--steps", 2, status=2
    )
    assert json.loads(command("eval", "--model_dir", "run"))["step"] == 1
    command("train", "--model_dir", "run", "--steps", 2, "--learning_rate", 0.5)


def test_saved_settings_apply_and_the_users_beat_them(command, tiny_flags, tmp_path):
    command("train", *tiny_flags, "--steps", 1, "--gin_param", "Adafactor.beta1 = 0.5", "--learning_rate", 0.25)
    command("train", "--model_dir", "run", "--steps", 2, "--gin_param", "Adafactor.beta1 = 0.75", "--batch_size", 3)
    record = set((tmp_path / "run" / "operative_config.gin").read_text().splitlines())
    assert {"Adafactor.beta1 = 0.75", "Model.batch_size = 3", "Model.learning_rate_schedule = 0.25"} <= record
    assert {"Model.model_spec = @Architecture()", "Architecture.d_model = 64"} <= record


def test_a_users_own_task_and_schedule_survive_the_record(command, tiny_flags, tmp_path):
    (tmp_path / "own_code.py").write_text(
        "import gin, ipu_t5\n"
        "splits = {'train': 'train.tsv', 'validation': 'validation.tsv'}\n"
        "ipu_t5.add_task('own', splits, metrics=lambda targets, predictions: {'undefined': float('nan')})\n"
        "@gin.configurable\n"
        "def own_schedule(step, rate=0.0):\n"
        "    return rate\n"
    )
    flags = ["--gin_param=Model.learning_rate_schedule = @own_schedule", "--gin_param=own_schedule.rate = 0.5"]
    command("train", *tiny_flags, "--module_import", "own_code", "--task", "own", "--steps", 1, *flags)
    command("train", "--model_dir", "run", "--steps", 2)
    assert {flag.partition("=")[2] for flag in flags} < set(
        (tmp_path / "run/operative_config.gin").read_text().split("\n")
    )
    assert (
        command("eval", "--model_dir", "run") == '{"step": 2, "task": "own", "undefined": null, "also_in_train": 5}\n'
    )
    assert "(there is no rnu)" in command("eval", "--model_dir", "rnu", status=2)


def test_a_finetuned_run_continues_and_repeats_after_its_base_has_moved_on(command, make_model, task, tmp_path):
    base = make_model("base")
    base.train(task, 2)
    make_model().finetune(task, 1, base.model_dir)
    base.train(task, 4)
    assert make_model().finetune(task, 1, base.model_dir) == []
    command("train", "--model_dir", "run", "--steps", 4)
    command("finetune", "--gin_file", "run/operative_config.gin", "--model_dir", "again")
    torch.testing.assert_close(
        *(weights(tmp_path / name / "model.ckpt-4") for name in ("run", "again")), atol=0, rtol=0
    )


def test_naming_one_file_keeps_a_runs_other_splits(command, tiny_flags, tmp_path):
    command("train", *tiny_flags, "--steps", 1)
    command("train", "--model_dir", "run", "--steps", 2, "--validation_file", "train.tsv")
    command("train", "--model_dir", "run", "--steps", 3, "--train_file", "validation.tsv")
    assert len(command("score", "--model_dir", "run").split()) == 40


def test_a_flag_beats_a_binding_without_evaluating_it_and_is_not_bound(command, tiny_flags, tmp_path):
    bindings = ["Model.batch_size = %NOT_SET", "Model.train.steps = %gin.REQUIRED", "LoRA.rank = 0", "LoRA.alpha = 3"]
    command("train", *tiny_flags, *(f"--gin_param={binding}" for binding in bindings), "--steps=1", "--lora_rank=2")
    assert not {"model_dir", "batch_size"} & set(gin.get_bindings(Model, resolve_references=False))
    gin.clear_config()
    assert (Model("run").batch_size, Model("run").lora) == (4, ipu_t5.LoRA(rank=2, alpha=3))


def test_ipu_check_takes_only_the_ipu_configs_bindings(command, no_poptorch):
    check = ["ipu-check", "--target=rehearsal", "--gin_param=IPUConfig.optimizer_state_offchip = True"]
    others = ["IPUEstimator.micro_batch_size = -1", "TorchEstimator.micro_batch_size = -1", "AdamW.betas = None"]
    assert "FAILED" not in command(*check, *(f"--gin_param={binding}" for binding in others))
    assert "replication_factor" in command(*check, "--gin_param=IPUConfig.replication_factor = -1", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gin_param", "Model.batch_sise = 4"], "Did you mean 'batch_size'"),
        (["--gin_param", "Model.train.stpes = 4"], "Did you mean 'steps'"),
        (["--gin_param", "Modle.batch_size = 4"], "Modle"),
        (["--gin_param", "Model.model_spec = t5-small"], "put quotes around text"),
        (["--gin_param", "Model.batch_size = %NOT_SET"], "NOT_SET"),
        (["--gin_param", "TSAK = 'glue_mrpc'"], "TSAK"),
        (["--gin_param", "typo/Model.batch_size = 4"], "typo"),
        (["--gin_param", "TorchEstimator.precision = 'fp32'"], "precision must be one of"),
        (["--gin_file", "models/smal.gin"], "Did you mean 'models/small.gin'"),
        (["--module_import", "no_such_module"], "no_such_module"),
        (["--batch_size", "0"], "--batch_size must be a positive"),
        (["--gin_param", "Model.batch_size = 0"], ": Model.batch_size must be a positive"),
        (["--batch_size", "1000000000"], "--batch_size must be at most 65,536"),
        (["--learning_rate", "nan"], "--learning_rate must be a number"),
        (["--patience", "0"], "--patience must be a positive"),
        (["--lora_rank", "0"], "--lora_rank must be a positive"),
        (["--gin_param", "Model.pack = true"], "Write True"),
        (["--gin_param", "Model.learning_rate = 0.1"], "Did you mean 'learning_rate_schedule'"),
        (["--gin_param", "Model.optimizer = @Adam()"], "Did you mean 'AdamW'"),
        (["--gin_param", "Cycle.cycle_weight = 2"], "Add Model.objective = @Cycle()"),
        (["--gin_param", "Architecture.d_model = 8"], "Add Model.model_spec = @Architecture()"),
        (["--gin_param", "add_task.seed = 1"], "add_task isn't in use"),
        (["--gin_param", "A = %A", "--gin_param", "Model.seed = %A"], "leads back to itself"),
        (["--gin_param", "AdamW.weight_decay = 0.1"], "Add Model.optimizer = @AdamW()"),
        (["--gin_param", "Noam.warmup_steps = 5"], "Noam isn't in use"),
        (["--gin_file", "typo.gin"], "Did you mean 'PEAK_RATE'"),
        (["--gin_file", "bare.gin"], "Did you mean Model.batch_size"),
        (["--metrics", "bleu"], "--metrics is for a Task made from files"),
        ([], "train needs --steps or --epochs.\n"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(command, tmp_path, arguments, message):
    (tmp_path / "models").mkdir()
    (tmp_path / "typo.gin").write_text("include 'schedules/warmup_and_decay.gin'\nPEAK_RAET = 0.5\n")
    (tmp_path / "bare.gin").write_text("batch_size = 64\n")
    error = command("train", "--model_dir", "run", "--task", "glue_mrpc", *arguments, status=2)
    assert message in error and error.count("\n") == 1 and "In call to" not in error
    assert not (tmp_path / "run").exists()


def test_repeated_file_flags_add_their_files(command, tiny_flags, tmp_path):
    (tmp_path / "more.tsv").write_text("red cat\tred\n" * 3)
    flags = ["--train_file", "train.tsv", "--train_file", "more.tsv", "train.tsv"]
    flags += ["--validation_file", "validation.tsv", "--validation_file", "more.tsv"]
    report = command("check", *tiny_flags[:-4], *flags)
    assert "train: 43 rows" in report and "validation: 8 rows" in report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("score --input_file=a --target_file=b --encoding=cp1250", "--encoding is for scoring a Task"),
        ("score --input_file=a --target_file=b --split=test", "--split is for scoring a Task"),
        ("score --task=glue_mrpc --template={0}", "--template goes with --input_file"),
        ("predict", "predict needs --input_file."),
        ("predict --input_file=a --beam_size=2 --temperature=1", "Set --beam_size 1, or leave out --temperature."),
    ],
)
def test_inference_refuses_a_flag_that_it_would_drop(command, words, message):
    assert message in command(*words.split(), "--model_dir=run", status=2)


def test_the_librarys_own_refusals_name_flags(command, tiny_flags, tmp_path):
    assert "Check --model_dir, train first, or give a --model_spec." in command("export", "--model_dir=run", status=2)
    command("train", *tiny_flags, "--steps", 1)
    assert "Leave out --adapter, or train with --lora_rank." in command(
        "export", "--model_dir=run", "--adapter", status=2
    )
    assert "both --input_file and --target_file" in command(
        "score", "--model_dir=run", "--input_file=train.tsv", status=2
    )
    (tmp_path / "wide.csv").write_text("left,right\nred,cat\nblue,dog\n")
    (tmp_path / "one.txt").write_text("red\n")
    score = ["score", "--model_dir=run", "--input_file=wide.csv"]
    assert "Set a --target_file of one column" in command(*score, "--target_file=wide.csv", status=2)
    assert "Set --template to choose" in command(*score, "--target_file=one.txt", status=2)
    assert "with no LoRA, and can't go on with --lora_rank 2 --lora_targets q,v" in command(
        "train", "--model_dir=run", "--steps=2", "--lora_rank=2", status=2
    )
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "config.json").write_text("{}")
    export = ["export", "--model_dir=run", "--export_dir=out"]
    assert "Use another --export_dir, or --overwrite." in command(*export, status=2)
    command(*export, "--overwrite")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["d_model"] == 64


def test_a_command_names_the_bindings_that_only_others_use(command, tiny_flags, said):
    shared = ["--gin_param=Model.eval.max_examples = 2", "--gin_param=Decoding.beam_size = 2"]
    command("check", *tiny_flags[:-4], "--gin_file=decoding/beam_search.gin", "--gin_param=Model.pack = True")
    assert "no effect" not in said() and "in use" not in said()
    command("check", *tiny_flags[:-4], *shared, "--gin_param=AdamW.eps = 0.1", "--seed=1")
    idle = ["--seed", "Model.eval.max_examples", "Decoding.beam_size", "AdamW.eps"]
    assert re.findall(r"(\S+) has no effect on check", said()) == idle


def test_control_codes_are_escaped_on_a_terminal_and_exact_in_a_pipe(command, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "predict", lambda *_, **__: ["\x1b[2Jred"])
    assert command("predict", "--model_dir=run", "--gin_param=Model.predict.json_lines = False") == "\x1b[2Jred\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command("predict", "--model_dir=run", "--gin_param=Model.predict.json_lines = False") == "\\x1b[2Jred\n"


def test_file_flags_and_a_new_decoding_reach_a_runs_validation(command, tiny_flags, tmp_path):
    validation = ("--gin_param", "Validation.task = @add_task()", "--gin_param", "Validation.beam_size = 2")
    command("train", *tiny_flags, *validation, "--steps", 1)
    (tmp_path / "other.tsv").write_text("red cat\tred\n", encoding="utf-8")
    decoding = ("--gin_param", "Validation.decoding = @Decoding()", "--gin_param", "Decoding.beam_size = 3")
    command("train", "--model_dir", "run", "--steps", 2, "--validation_file", "other.tsv", *decoding)
    saved = (tmp_path / "run" / "operative_config.gin").read_text()
    assert "Validation.beam_size = 3" in saved
    assert "other.tsv" in saved
