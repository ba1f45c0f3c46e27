"""A user's own files need neither seqio nor TensorFlow, and don't load them where they are installed."""

import json

import pytest

from tests.manual import inputs
from tests.manual.pages import examples, text_of

# Runs the README's commands, their repeat, the demo and the notebook, small. Without seqio, it then tries the rest.
PROGRAM = """
import json, shlex, sys

HEAVY = ("seqio", "tensorflow", "tensorflow_text", "jax")
commands, cells, is_installed = json.loads(sys.argv[1])
if not is_installed:
    sys.modules.update(dict.fromkeys(HEAVY))

import gin
import ipu_t5
from ipu_t5 import cli
from ipu_t5.cli import demo
from ipu_t5.data import dates

demo._STEPS = 2
dates._SPLITS.update(validation=slice(0, 4), train=slice(4, 40))
for command in commands:
    gin.clear_config()
    assert cli.main(shlex.split(command, comments=True)[1:]) == 0, command
gin.clear_config()
for cell in cells:
    exec(cell, globals())
assert not any(map(sys.modules.get, HEAVY))

if not is_installed:
    texts = {"calm": ["it was fine", "it was good"], "loud": ["it was awful", "it was vile"]}
    ipu_t5.add_attribute_task("tone", {"train": texts, "validation": texts})
    model = ipu_t5.Model("runs/tone", batch_size=2, group_by_attribute=True)
    model.train("tone", epochs=1)
    assert "accuracy" in model.eval("tone", max_length=2)[0]

    ipu_t5.add_task("pairs", {"train": "train.tsv", "validation": "validation.tsv"})
    ipu_t5.add_mixture("both", ["pairs", "normalize_dates"])
    model = ipu_t5.Model("runs/both", batch_size=2, sequence_length=32, pack=True)
    model.check("both")
    model.train("both", 2)
    assert len(model.score(mixture_or_task_name="pairs")[0]) == 20
    assert cli.main(["tasks"]) == 0
    for sys.platform in (sys.platform, "win32"):
        for ask in (lambda: model.train("glue_mrpc", 3), lambda: ipu_t5.add_unsupervised_task("b", {"train": "books"})):
            try:
                ask()
            except ipu_t5.UserError as error:
                print("Refused:", error)
"""
SMALL = "\nSTEPS = 2\nBATCH_SIZE = 4\nVALIDATION_SIZE = 3"


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize("is_installed", [False, True], ids=["unimportable", "installed"])
def test_the_spreadsheet_commands_the_demo_and_the_notebook(run_python, tiny_hub, tmp_path, is_installed):
    inputs.write_readers_files(tmp_path)
    lines = [each.code for each in examples("README.md") if each.language == "sh" and "runs/reviews" in each.code]
    assert [line.split()[1] for line in lines] == ["train", "serve", "eval", "predict", "report"]
    del lines[1]  # It runs until it is stopped. tests/serving/ starts it.
    commands = [line.replace("--steps 200", "--steps 2") for line in lines]
    commands += ["ipu-t5 train --gin_file runs/reviews/operative_config.gin --model_dir runs/again", "ipu-t5 demo"]
    notebook = json.loads(text_of("notebooks/your_own_csv.ipynb"))
    _, parameters, *cells = ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    job = json.dumps([commands, [parameters + SMALL, *cells], is_installed])
    printed = run_python("-c", PROGRAM, job, HF_HUB_CACHE=str(tiny_hub), HF_HUB_OFFLINE="1").stdout
    assert "Held-out accuracy after 2 steps" in printed and list(tmp_path.glob("runs/my_table/export-*"))
    refusals = [line for line in printed.splitlines() if line.startswith("Refused:")]
    assert [("pip install" in line, "no wheels for Windows" in line) for line in refusals] == (
        [] if is_installed else [(True, False)] * 2 + [(False, True)] * 2
    )
