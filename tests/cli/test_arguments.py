"""The flags, which are parsed without importing what they stand for."""

import dataclasses
import os
import sys

import pytest

from ipu_t5 import Decoding, UserError
from ipu_t5.cli import exit_status
from ipu_t5.cli.arguments import group_flags, make_parser, parse_arguments
from ipu_t5.estimators.ipu.estimator import TARGETS


def test_help_the_version_and_a_mistyped_flag_load_no_torch(run_python):
    script = """
import sys
from ipu_t5 import cli
from ipu_t5.compat import command

calls = [(cli, words) for words in ("--help", "train --help", "predict --help", "--version", "train --stpes=1")]
for program, words in [*calls, (command, "--help")]:
    try:
        program.main(words.split())
    except SystemExit as stop:
        print("status", stop.code)
print(sorted({"torch", "tensorflow", "seqio", "transformers", "ipu_t5.model"} & set(sys.modules)))
"""
    finished = run_python("-c", script)
    *lines, loaded = finished.stdout.splitlines()
    assert [line.split()[1] for line in lines if line.startswith("status ")] == ["0", "0", "0", "0", "2", "0"]
    assert loaded == "[]" and "--beam_size" in finished.stdout and "--stpes" in finished.stderr


@pytest.mark.parametrize("command", ["predict", "eval", "export"])
def test_each_decoding_option_has_a_flag_with_help(command, capsys):
    fields = [field for field in dataclasses.fields(Decoding) if field.name != "logits_processors"]  # Those are code.
    words = [f"--{field.name}" if field.type == "bool" else f"--{field.name}=1" for field in fields]
    flags = group_flags(make_parser().parse_args([command, *words]))
    texts = {"draft": "1", "regex": "1", "json_schema": "1", "choices": ["1"]}
    assert flags == {f"Model.{command}": {**{field.name: 1 for field in fields}, **texts}}
    assert (type(flags[f"Model.{command}"]["max_length"]), type(flags[f"Model.{command}"]["alpha"])) == (int, float)
    with pytest.raises(SystemExit):
        make_parser().parse_args([command, "--help"])
    assert "--alpha ALPHA the exponent of beam search" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --stpes 1", "There is no flag --stpes. Did you mean --steps?"),
        ("train --batch-size=1", "Did you mean --batch_size?"),
        ("train --output_dir run", "Did you mean --model_dir?"),
        ("train --per_device_train_batch_size 8", "Did you mean --batch_size?"),
        ("train --lr 0.1", "Did you mean --learning_rate?"),
        ("finetune --max_steps 3", "Did you mean --steps?"),
        ("train --eval_steps 5", "Did you mean --validate_every?"),
        ("train --save_steps 5", 'Did you mean --gin_param "Model.save_checkpoints_steps = ..."?'),
        ("train --beam_size 4", "It is for eval, predict, export, compile."),
        ("train --num_beams 4", "--beam_size is for eval"),
        ("predict --num_beams 4", "Did you mean --beam_size?"),
        ("predict --max_new_tokens 4", "Did you mean --max_length?"),
        ("predict --do_sample", "Did you mean --temperature?"),
        ("eval --top_k 4", "Did you mean --keep_top_k?"),
        ("export --output_dir here", "Did you mean --export_dir?"),
        ("train --strict false", "'false' is out of place"),
        ("trian", "Did you mean 'train'?"),
        ("train --steps 1 --steps 2", "--steps is given twice, as 1 and 2"),
        ("predict --input_file a --input_file b", "--input_file is given twice"),
        ("report run --output_file a --output_file b", "--output_file is given twice"),
        ("ipu-check --ipus 1 --ipus 4", "--ipus is given twice"),
        ("train --repair_vocabulary --no_repair_vocabulary", "contradict each other"),
    ],
)
def test_a_wrong_flag_gets_one_line(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(words.split())
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def test_a_flag_may_be_repeated_with_the_same_value():
    assert group_flags(parse_arguments(["train", "--steps=1", "--steps=1"])) == {"Model.train": {"steps": 1}}


@pytest.mark.parametrize(("name", "status"), [("stdout", 141), ("stderr", 2)])
def test_a_closed_pipe_adds_no_error_and_leaves_nothing_to_flush(name, status, monkeypatch, capsys):
    def job():
        print("a line", flush=True)
        raise UserError("A mistake.")

    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:  # Closing flushes it.
        patch.setattr(sys, name, pipe)
        patch.setattr(sys, "path", list(sys.path))
        assert exit_status("program", job) == status
    assert capsys.readouterr().err == ""


def test_ipu_check_takes_each_target():
    assert [make_parser().parse_args(["ipu-check", "--target", target]).target for target in TARGETS] == list(TARGETS)


def test_follow_passes_none_and_a_flag_left_out_passes_nothing():
    flags = group_flags(make_parser().parse_args(["eval", "--checkpoint_steps=follow", "--strict"]))
    assert flags == {"Model.eval": {"checkpoint_steps": None}, "TextPolicy": {"strict": True}}
