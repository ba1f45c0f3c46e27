"""Executes the notebooks in a real kernel, at reduced size. Those that define a Task or bind gin run more than once."""

import copy
import json
import os

import pytest

from tests.conftest import PYTHONPATH
from tests.manual.inputs import write_public_sets
from tests.manual.pages import NOTEBOOKS, text_of
from tests.reports.reading import Page

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

SMALL = {"STEPS": 2, "BATCH_SIZE": 4}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_is_valid_installs_first_and_has_no_outputs(name):
    notebook = nbformat.reads(text_of(name), as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.metadata.get("tags") for cell in cells[:2]] == [["install"], ["parameters"]]
    assert not any(cell.outputs or cell.execution_count for cell in cells)


@pytest.fixture
def execute(tmp_path):
    """Runs a notebook from top to bottom for each dict of parameters, in one kernel. Returns each pass's outputs."""

    def run(name, *passes, **environment):
        notebook = nbformat.reads(text_of(f"notebooks/{name}.ipynb"), as_version=4)
        cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        notebook.cells = [_with(parameters, cell) for parameters in passes for cell in cells]
        for number, cell in enumerate(notebook.cells):
            cell.id = str(number)
        own = {"PYTHONPATH": PYTHONPATH, "OMP_NUM_THREADS": "1", "IPYTHONDIR": str(tmp_path / "ipython")}
        client = nbclient.NotebookClient(notebook, timeout=600, startup_timeout=300)
        client.execute(cwd=tmp_path, env={**os.environ, **own, **environment})
        starts = range(0, len(notebook.cells), len(cells))
        return [Outputs(notebook.cells[start : start + len(cells)]) for start in starts]

    return run


def _with(parameters, cell):
    cell = copy.deepcopy(cell)
    if cell.metadata.get("tags") == ["parameters"]:
        for name, value in parameters.items():
            assert f"\n{name} = " in f"\n{cell.source}", f"The notebook has no parameter {name}."
            cell.source += f"\n{name} = {value!r}"
    return cell


class Outputs:
    """What the cells showed in one pass through a notebook."""

    def __init__(self, cells):
        self._cells = cells

    def of(self, code, kind="text/plain"):
        """What the last cell that has `code` in it displayed or printed."""
        outputs = next(cell.outputs for cell in reversed(self._cells) if code in cell.source)
        results = [output.data[kind] for output in outputs if output.output_type == "execute_result"]
        return "".join(results or (output.text for output in outputs if output.get("name") == "stdout"))

    def table(self, code):
        head, *rows = Page(self.of(code, "text/html")).table("dataframe")
        return [dict(zip(head, row)) for row in rows]


def offline(tiny_hub):
    return {"HF_HUB_CACHE": str(tiny_hub), "HF_HUB_OFFLINE": "1"}


@pytest.mark.slow
@pytest.mark.pretrained
def test_quick_start_with_the_real_t5_small(execute, data_dir, tmp_path):
    (outputs,) = execute("quick_start", {**SMALL, "VALIDATE_EVERY": 2, "MAX_EXAMPLES": 8})
    assert [row["step"] for row in outputs.table("model.train(")] == ["1", "2"]
    assert list(outputs.table("model.eval(")[0]) == ["step", "task", "accuracy", "f1"]
    answers = outputs.of("model.predict(")
    assert answers == outputs.of("exported.generate(") and answers.count("equivalent'") == 2
    assert outputs.of("model.plot(", "image/png")
    assert (tmp_path / "runs" / "mrpc" / "report.html").is_file()


@pytest.mark.slow
@pytest.mark.pretrained
def test_your_own_csv_on_its_default_and_then_on_a_file(execute, tiny_hub, tmp_path):
    (tmp_path / "mine.csv").write_text("Question;Answer\n" + "".join(f"what is {n} and 1?;{n + 1}\n" for n in range(9)))
    small = {**SMALL, "VALIDATION_SIZE": 3, "LENGTHS": {"inputs": 32, "targets": 4}}
    own = {"FILE": "mine.csv", "INPUTS": "sum: {question}", "TARGETS": "answer", "MODEL_DIR": "sums"}
    default, mine = execute("your_own_csv", small, {**small, **own}, **offline(tiny_hub))
    assert "route ticket: Hello, I was charged twice." in default.of("model.predict(")
    assert "sum: what is" in mine.of("model.check(") and "route ticket" not in mine.of("model.check(")
    for outputs, folder in ((default, "runs/my_table"), (mine, "sums")):
        assert list(outputs.table("model.eval(")[0]) == ["step", "task", "accuracy"]
        assert list((tmp_path / folder).glob("export-*/README.md"))


@pytest.mark.slow
@pytest.mark.pretrained
def test_attribute_transfer_on_each_kind_of_data(execute, tiny_hub, tmp_path):
    write_public_sets(tmp_path / "data")
    files = {"low": "data/yelp/sentiment.train.0", "high": "data/yelp/sentiment.train.1"}
    small = {**SMALL, "HELD_OUT": 1, "TEXTS": ["so poor"]}
    passes = {
        "runs/transfer": small,
        "own": {**small, "DATA": files, "ATTRIBUTE": "high", "MODEL_DIR": "own"},
        "reviews": {**small, "DATA": "yelp", "MODEL_DIR": "reviews"},
        "hand": {**small, "DATA": "seqio", "MODEL_DIR": "hand"},
    }
    environment = {**offline(tiny_hub), "IPU_T5_DATA_DIR": str(tmp_path / "data")}
    seen = []  # So many scores turn the table on its side, with step 2 at its head and the Task below.
    for folder, outputs in zip(passes, execute("attribute_transfer", *passes.values(), **environment)):
        assert outputs.of("model.predict(").count("so poor  ->") == 3
        entries = map(json.loads, (tmp_path / folder / "metrics.jsonl").read_text().splitlines())
        attributes = {entry["attribute"] for entry in entries if entry["kind"] == "train"}
        seen.append((outputs.table("model.eval(")[0]["2"], *sorted(attributes)))
    assert seen == [
        ("my_attributes", "negative", "positive"),
        ("my_attributes", "high", "low"),
        ("yelp", "negative", "positive"),
        ("by_hand", "negative", "positive"),
    ]
