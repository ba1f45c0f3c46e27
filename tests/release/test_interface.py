"""A program or a command line that follows the docs of release 0.1.0 is still accepted.

Names and arguments may be added, and defaults may change.
"""

import configparser
import json
import re
from pathlib import Path

import gin
import pytest

import ipu_t5
from tests.conftest import ROOT
from tests.release.names import find, signature

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())


def argument_names(written):
    """Those that can be passed by position, all of them, and those that are required."""
    positional = written.partition("*")[0]
    return re.findall(r"\w+", positional), re.findall(r"\w+", written), re.findall(r"\w+\b(?!\?)", written)


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_name_exists_and_its_calls_bind(name):
    thing, written = find(name), RELEASED["names"][name]
    if written is not None:
        positional, every, required = argument_names(written)
        assert signature(thing).bind_partial(*positional).arguments == dict(zip(positional, positional))
        for names in (every, required):
            signature(thing).bind(**dict.fromkeys(names))


@pytest.mark.parametrize("selector", RELEASED["configurables"].split())
def test_gin_binds_each_argument(selector):
    names = {"ipu_config_from_pretrained": "IPUConfig.from_pretrained"}.get(selector, selector)
    written = RELEASED["names"].get(f"ipu_t5.{names}") or RELEASED["names"].get(f"ipu_t5.schedules.{names}", "")
    assert gin.get_configurable(selector)
    for argument in argument_names(written)[1]:
        ipu_t5.parse_gin(bindings=f"{selector}.{argument} = 1")
        assert gin.query_parameter(f"{selector}.{argument}") == 1


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_takes_its_flags(command, capsys):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    scripts = dict(line.split(" = ") for line in setup["options.entry_points"]["console_scripts"].strip().splitlines())
    program, *words = command.split()
    flags = RELEASED["commands"][command].split()
    with pytest.raises(SystemExit) as stop:  # argparse checks each value as it comes, and stops at --help.
        find(scripts[program].replace(":", "."))([*words, *flags, "--help"])
    printed = capsys.readouterr()
    assert stop.value.code == 0, printed.err
    # It would object to an unknown flag only after that. absl's --no<flag> forms aren't listed.
    listed = re.findall(r"\[(--[\w-]+)|^ +(--[\w-]+)", printed.out, re.MULTILINE)
    expected = {flag.partition("=")[0] for flag in flags if flag.startswith("--") and not flag.startswith("--no")}
    assert expected <= set(map("".join, listed))


@pytest.mark.parametrize("name", RELEASED["gin_files"].split())
def test_a_bundled_gin_file_parses_from_any_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ipu_t5.parse_gin(name)
    assert " = " in gin.config_str()


def test_the_t5_librarys_gin_files_parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    find("ipu_t5.compat.t5")
    for name in RELEASED["mesh_gin_files"].split():
        gin.clear_config()
        gin.parse_config_file(name)
        assert " = " in gin.config_str(), name


def test_the_built_in_tasks_are_registered():
    import seqio

    find("ipu_t5.tasks").register()
    assert set(RELEASED["tasks"].split()) <= {*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()}


def test_add_task_takes_each_metrics_name():
    names = RELEASED["metrics"].split()
    assert len(ipu_t5.add_task("every_metric", {"train": [("a", "b")]}, metrics=names).metric_fns) == len(names)
