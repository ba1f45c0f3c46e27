"""gin's own features work as in gin, whatever the user has put on its search path or registered with it."""

import io
import sys
from pathlib import Path

import gin
import pytest

import ipu_t5
from ipu_t5 import Model, UserError
from ipu_t5.cli import main
from ipu_t5.compat.mesh import gin_bridge
from ipu_t5.compat.mesh.gin_reader import GinReader
from ipu_t5.config import gin_internals
from ipu_t5.config.gin_files import BUNDLED

HEADER = "from __gin__ import dynamic_registration\n"
PARSERS = [ipu_t5.parse_gin, gin.parse_config_file]
MODULE = """
import gin

@gin.configurable
def steady(step, total, rate=0.5):
    return rate

def plain(step, total, rate=0.5):
    return rate
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, on Python's path. What a test registers with gin is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("_LOCATION_PREFIXES", "_FILE_READERS"):
        monkeypatch.setattr(gin.config, name, list(getattr(gin.config, name)))
    yield tmp_path
    gin.clear_config()
    for selector in [name for name, _ in gin.config._REGISTRY.items() if name.startswith("theirs.")]:
        gin.config._REGISTRY.pop(selector)
    sys.modules.pop("theirs", None)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize("parse", PARSERS)
@pytest.mark.parametrize("place", ["second", "theirs"])
def test_a_users_file_beats_a_bundled_one(parse, place, folder, monkeypatch, caplog):
    root = folder if place == "second" else folder / "site"  # Then `theirs` is a package, and no folder here.
    monkeypatch.syspath_prepend(root)
    for name in ("__init__.py", "models/__init__.py"):
        write(root / place / name, "")
    write(root / place / "models/base.gin", "include 'more.gin'\nModel.batch_size = 3")
    write(root / place / "more.gin", "include 'ipu_t5/gin/decoding/beam_search.gin'")
    Path("models").mkdir()
    gin.add_config_file_search_path("first"), gin.add_config_file_search_path(place)
    parse("models/base.gin")
    assert (Model("run").batch_size, ipu_t5.Decoding().beam_size) == (3, 4)
    assert not caplog.records
    sys.modules.pop("theirs.models", None)


def test_a_users_own_reader_beats_a_bundled_file():
    gin.config.register_file_reader(
        lambda _: io.StringIO("Model.batch_size = 7"), lambda name: name == "models/base.gin"
    )
    ipu_t5.parse_gin("models/base.gin")
    assert Model("run").batch_size == 7


def test_the_search_path_beats_the_t5_librarys_files():
    name = next(iter(gin_bridge.bundled_gin_files.FILES))
    write(f"mine/{name}", "MINE = 1")
    gin.add_config_file_search_path("mine")
    gin.parse_config_file(name)
    assert gin.query_parameter("%MINE") == 1 and [each.key for each in GinReader().file(name)] == ["MINE"]


@pytest.mark.parametrize("parse", PARSERS)
def test_a_file_that_includes_itself(parse):
    write("models/small.gin", "include 'models/small.gin'")
    write("a.gin", "include 'b.gin'")
    write("b.gin", "include './a.gin'")
    with pytest.raises(UserError, match=r"includes itself\. .*include 'ipu_t5/gin/models/small.gin'"):
        parse("models/small.gin")
    with pytest.raises(UserError, match=r"a\.gin includes itself, through .*b\.gin"):
        parse("a.gin")
    write("a.gin", "include 'models/base.gin'\ninclude 'models/base.gin'")
    parse("b.gin")


@pytest.mark.parametrize("parse", PARSERS)
def test_a_macro_that_leads_back_to_itself(parse):
    write("macros.gin", "A = %B\nB = [1, {'x': %C}]\nC = %B\nModel.batch_size = %A")
    with pytest.raises(UserError, match="%B -> %C -> %B"):
        parse("macros.gin")
        Model("run")


def test_our_files_and_records_parse_beside_namesakes(make_model, task):
    make_model("first", optimizer="adamw").train(task, 1)
    for name in {name for name in gin_internals.configurable_names() if gin_internals.is_registered(f"ipu_t5.{name}")}:
        gin.register(name, module="theirs")(lambda size=0: size)
    gin.register("train", module="theirs.Model")(lambda size=0: size)
    for path in BUNDLED.glob("*/*.gin"):
        ipu_t5.parse_gin(f"{path.parent.name}/{path.name}")
        assert not [selector for _, selector in gin_internals.current_bindings() if selector.startswith("theirs")]
        gin.clear_config()
    assert main(["train", "--model_dir=first", "--steps=2", "--gin_param=theirs.AdamW.size = 5"]) == 0
    gin.clear_config()
    assert main(["train", "--gin_file=first/operative_config.gin", "--model_dir=second"]) == 0
    assert gin.query_parameter("theirs.AdamW.size") == 5 and type(Model("second").optimizer) is ipu_t5.AdamW


def test_dynamic_registration_binds_ours_and_its_run_goes_on():
    write("theirs.py", MODULE)
    write(
        "run.gin",
        f"""{HEADER}
import __main__ as train_script
import ipu_t5 as t5
import theirs as mine
include 'models/random_tiny.gin'
t5.add_task:
  name = 'colours'
  splits = {{'train': [['red', 'warm']], 'validation': [['blue', 'cold']]}}
t5.Model.batch_size = 1
t5.Model.optimizer = @t5.AdamW()
t5.AdamW.eps = 0.25
t5.Model.train.steps = 1
t5.Model.train.mixture_or_task_name = @t5.add_task()
t5.Model.learning_rate_schedule = @mine.steady
mine.steady.rate = 0.125
""",
    )
    assert main(["train", "--gin_file=run.gin", "--model_dir=run"]) == 0
    assert "steady.rate = 0.125" in gin.config_str()
    gin_internals.refresh_references()  # As after a notebook's cell.
    for command in (["eval", "--max_length=2"], ["train", "--steps=2"]):
        gin.clear_config()
        assert main([*command, "--model_dir=run"]) == 0
    record = Path("run/operative_config.gin").read_text()
    assert all(line in record for line in ("import theirs\n", "\nsteady.rate = 0.125", "AdamW.eps = 0.25"))


def test_what_only_dynamic_registration_knows_must_be_given_again(make_model, task, capsys):
    write("theirs.py", MODULE)
    lines = (
        "import ipu_t5\nimport theirs\nipu_t5.Model.learning_rate_schedule = @theirs.plain\ntheirs.plain.rate = 0.125"
    )
    write("run.gin", HEADER + lines)
    ipu_t5.parse_gin("run.gin")
    assert make_model("run").train(task, 1)[0]["learning_rate"] == 0.125
    gin.clear_config()
    gin.config._REGISTRY.pop("theirs.plain")  # As in a new process.
    gin.config._INVERSE_REGISTRY.pop(sys.modules["theirs"].plain)
    assert main(["train", "--steps=2", "--model_dir=run"]) == 2
    assert "learning_rate_schedule needs a value" in capsys.readouterr().err
    gin.clear_config()
    assert main(["train", "--steps=2", "--model_dir=run", "--gin_file=run.gin"]) == 0


def test_a_short_name_under_dynamic_registration_is_explained():
    write("run.gin", f"{HEADER}Model.batch_size = 1")
    with pytest.raises(UserError, match=r"import ipu_t5.*ipu_t5\.Model\.batch_size"):
        ipu_t5.parse_gin("run.gin")


def test_a_t5x_style_file_on_the_search_path_names_the_macro_that_it_lacks(capsys):
    lines = (
        "import __main__ as train_script\nimport ipu_t5\nMODEL_DIR = %gin.REQUIRED\nipu_t5.Model.model_dir = %MODEL_DIR"
    )
    write("configs/run.gin", HEADER + lines)
    assert main(["train", "--gin_search_paths=other,configs", "--gin_file=run.gin"]) == 2
    assert "macro MODEL_DIR needs a value" in capsys.readouterr().err
    assert not gin_internals.has_imports()  # Another script, or the command line, wouldn't find its Tasks there.
