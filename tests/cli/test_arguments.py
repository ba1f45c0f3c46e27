"""The flags, which are parsed without importing what they stand for."""

import dataclasses

import pytest

from ipu_t5 import Decoding
from ipu_t5.cli.arguments import group_flags, make_parser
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
    names = [field.name for field in dataclasses.fields(Decoding)]
    flags = group_flags(make_parser().parse_args([command, *(f"--{name}=1" for name in names)]))
    assert flags == {f"Model.{command}": dict.fromkeys(names, 1)}
    assert (type(flags[f"Model.{command}"]["max_length"]), type(flags[f"Model.{command}"]["alpha"])) == (int, float)
    with pytest.raises(SystemExit):
        make_parser().parse_args([command, "--help"])
    assert "--alpha ALPHA the exponent of beam search" in " ".join(capsys.readouterr().out.split())


def test_ipu_check_takes_each_target():
    assert [make_parser().parse_args(["ipu-check", "--target", target]).target for target in TARGETS] == list(TARGETS)


def test_follow_passes_none_and_a_flag_left_out_passes_nothing():
    flags = group_flags(make_parser().parse_args(["eval", "--checkpoint_steps=follow", "--strict"]))
    assert flags == {"Model.eval": {"checkpoint_steps": None}, "TextPolicy": {"strict": True}}
