"""What only a fresh process can show: imports, noise, locales, the network, and installing."""

import ast
import shutil
import zipfile

import pytest

import ipu_t5
from tests.conftest import ROOT

HEAVY = "{'tensorflow', 'seqio', 'jax', 'transformers'} & set(sys.modules)"
PACKAGES = ("ipu_t5.attributes", "ipu_t5.estimators.distributed", "ipu_t5.estimators.ipu")
OPTIONAL = f"[name for name in sys.modules if name.startswith({PACKAGES})]"
NO_NETWORK = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("Touched the network:", arguments, file=sys.stderr)
        raise RuntimeError(event)

sys.addaudithook(refuse)
"""


def test_importing_is_lazy_and_plain_gin_finds_every_name(run_python):
    script = f"""
import sys
import gin, ipu_t5
assert "torch" not in sys.modules and not {OPTIONAL}
assert {{*ipu_t5.__all__, "schedules"}} <= set(dir(ipu_t5)) and not hasattr(ipu_t5, "Modle")
assert ipu_t5.schedules.Noam and ipu_t5.metrics.bleu and ipu_t5.data.tables.Options and ipu_t5.compat.install

gin.parse_config_file("models/small.gin")
gin.bind_parameter("Model.train.steps", 3)
assert not {OPTIONAL}
gin.parse_config("Model.objective = @Infilling()\\nIPUEstimator.target = 'rehearsal'")
gin.finalize()  # DistributedEstimator is still to be registered.

from ipu_t5 import *
model = Model("run")
assert (type(model.objective), type(model.estimator), model.estimator.target) == (Infilling, IPUEstimator, "rehearsal")
assert gin.get_bindings(DistributedEstimator) == {{}} and gin.config_is_locked()
"""
    run_python("-c", script)


def test_type_checkers_see_the_names_that_are_imported_lazily():
    nodes = ast.walk(ast.parse((ROOT / "ipu_t5" / "__init__.py").read_text()))
    block = next(node for node in nodes if isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING")
    declared = {alias.name: node.module for node in block.body for alias in node.names}
    assert declared == {**ipu_t5._MODULE_OF, **dict.fromkeys(ipu_t5._SUBMODULES, "ipu_t5")}


def test_predicting_loads_only_what_it_needs_and_files_are_utf8_in_any_locale(run_python, make_model, tmp_path):
    make_model().export(tmp_path / "exported")
    (tmp_path / "in.txt").write_text("Łódź\n", encoding="utf-8")
    script = f"""{NO_NETWORK}
import contextlib, ipu_t5.cli
with contextlib.suppress(SystemExit):
    ipu_t5.cli.main(["--help"])
model = ipu_t5.Model("new", "exported", sequence_length=8)
model.predict("in.txt", "out")
model.score("in.txt", "in.txt", scores_file="s")
assert not {HEAVY}, {HEAVY}
assert not {OPTIONAL}, {OPTIONAL}
"""
    finished = run_python("-c", script, LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    assert "finetune" in finished.stdout and "Touched" not in finished.stderr
    assert (tmp_path / "s.targets").read_bytes() == "Łódź\n".encode()


@pytest.mark.parametrize(
    "imports",
    [
        pytest.param("ipu_t5", marks=[pytest.mark.slow, pytest.mark.host]),
        pytest.param("seqio, torch, ipu_t5", marks=pytest.mark.slow),
        pytest.param("torch, seqio, ipu_t5", marks=pytest.mark.slow),
        pytest.param("ipu_t5, seqio, torch", marks=pytest.mark.slow),
    ],
)
def test_a_local_run_is_quiet_and_offline_and_draws_nothing_in_any_import_order(run_python, pieces, imports):
    script = f"""{NO_NETWORK}
import {imports}
from tests import tiny
import numpy, random, torch
print("imported", file=sys.stderr, flush=True)

def draw(seed=None):
    if seed:
        random.seed(seed), numpy.random.seed(seed), torch.manual_seed(seed)
    return random.random(), numpy.random.rand(), torch.rand(()).item()

draw(seed=1)
ipu_t5.add_task("words", {{"train": tiny.pairs(9), "validation": tiny.pairs(3)}})
model = tiny.model("run", {str(pieces)!r})
model.train("words", 3)
model.eval("words")
model.export()
found = draw()
draw(seed=1)
assert found == draw()
"""
    # What TensorFlow prints during the user's own import of it, ahead of ours, is out of our hands.
    early, lines = run_python("-c", script).stderr.split("imported\n")
    assert not early or imports != "ipu_t5"
    ours = ("Starting a new run", "Running on", "step ", "Warning: ")
    assert [line for line in lines.splitlines() if not line.startswith(ours)] == []


@pytest.mark.slow
@pytest.mark.parametrize("links", [True, False])
def test_a_wheel_has_gin_files_tasks_and_kernels_and_nothing_else_at_the_top(run_python, tmp_path, links):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "*.so")
    )
    for name in () if links else ("gin", "tasks"):
        (source / "ipu_t5" / name).unlink()
        (source / "ipu_t5" / name).write_text(f"../{name}")  # As git checks a link out where it can't make one.
    # One wheel is built by way of an sdist, and the other with no compiler.
    options, environment = ([], {}) if links else (["--wheel"], {"CC": "no-such-compiler"})
    run_python("-m", "build", "--outdir", "dist", *options, source, PYTHONPATH="", **environment)
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert [path.name for path in (tmp_path / "site").iterdir() if path.suffix != ".dist-info"] == ["ipu_t5"]
    for name in ("ipu_t5", "gin", "tasks"):
        shipped = tmp_path / "site" / "ipu_t5" / ("" if name == "ipu_t5" else name)
        files = [path.relative_to(ROOT / name) for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".gin")]
        assert [file for file in files if not (shipped / file).is_file()] == [], "List the package in setup.cfg."
    assert len(list((tmp_path / "site").rglob("*.so"))) == links
    if not links:
        return  # The other wheel has the same files, and shows that they work.
    script = """
import ipu_t5.tasks, seqio
from ipu_t5.nn.kernels import native
assert "portable" in native.available() and "site" in native.LIBRARY.parts
ipu_t5.parse_gin("examples/mrpc.gin")
print(ipu_t5.tasks.__file__, ipu_t5.config.gin_files.BUNDLED, seqio.get_mixture_or_task("glue_mrpc").name)
"""
    site = tmp_path / "site" / "ipu_t5"
    printed = run_python("-c", script, PYTHONPATH=str(site.parent)).stdout
    assert printed.split() == [str(site / "tasks" / "__init__.py"), str(site / "gin"), "glue_mrpc"]
