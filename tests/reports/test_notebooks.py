"""Tables, and cells that run twice."""

import json
import pickle

import pytest

from ipu_t5.reports.notebook_tables import Results
from tests.reports.reading import MARKUP, Page


def test_results_are_lists_of_dicts_that_show_as_tables(make_model, task):
    model = make_model()
    for results in (model.train(task, 2), model.eval(task, max_length=2)):
        assert isinstance(results, list) and {type(row) for row in results} == {dict}
        assert results == json.loads(json.dumps(results)) == pickle.loads(pickle.dumps(results))
        head, *rows = Page(results._repr_html_()).table("dataframe")
        assert head == list(results[0]) and [row[0] for row in rows] == [str(each["step"]) for each in results]


def test_a_long_table_shows_its_ends_and_text_stays_text():
    results = Results([{"step": step} for step in range(1000)] + [{"step": 1000, MARKUP: MARKUP}])
    rows = Page(results._repr_html_()).table("dataframe")
    assert len(rows) == 12 and (rows[0], rows[1], rows[-1]) == (["step", MARKUP], ["0", ""], ["1000", MARKUP])
    assert len(Page(results[-3:]._repr_html_()).table("dataframe")) == 4
    wide = {f"metric{number}": number for number in range(20)}
    assert Page(Results([wide])._repr_html_()).table("dataframe") == [[name, str(wide[name])] for name in wide]


CELLS = [
    "import gin, ipu_t5\nfrom tests import tiny",
    "gin.constant('WIDTH', NUMBER)\n@gin.configurable\ndef rate(step, scale=1):\n    return scale * NUMBER / 1000",
    "gin.parse_config_files_and_bindings([], ['Model.learning_rate_schedule = @rate', 'rate.scale = %WIDTH'])",
    "import seqio\nfrom ipu_t5.compat import t5\nipu_t5.compat.install()",
    """
task = ipu_t5.add_task("own", {"train": tiny.pairs(9), "validation": tiny.pairs(NUMBER)})
seqio.TaskRegistry.add("plain", task.source, task.output_features, task.preprocessors, metric_fns=task.metric_fns)
t5.data.TaskRegistry.add("old", t5.data.Task, dataset_fn=lambda split, shuffle_files: None, splits=["train"],
                         text_preprocessor=[], metric_fns=[], output_features=task.output_features)
seqio.MixtureRegistry.add("both", ["own", "plain"], default_rate=1)
""",
    "model = tiny.model('run', PIECES)\nmodel.train('both', NUMBER)",
    "model.eval('plain', max_length=2)",
    "model.plot()",
]


@pytest.mark.slow
def test_every_cell_can_run_again_and_its_new_definition_counts(run_python, pieces):
    pytest.importorskip("IPython")
    script = f"""
import json
from IPython.core.interactiveshell import InteractiveShell
shell, seen = InteractiveShell.instance(), []
shell.display_formatter.active_types = shell.display_formatter.format_types
for number in (1, 2):
    shell.user_ns.update(NUMBER=number, PIECES={str(pieces)!r})
    for cell in {CELLS!r}:
        outcome = shell.run_cell(cell)
        outcome.raise_error()
        seen.append(sorted(shell.display_formatter.format(outcome.result)[0]))
        shell.run_cell(cell).raise_error()
print(json.dumps([seen[-3:], [json.loads(line) for line in open("run/metrics.jsonl")]]))
"""
    kinds, entries = json.loads(run_python("-c", script, IPYTHONDIR="ipython").stdout.splitlines()[-1])
    assert kinds == [["text/html", "text/plain"], ["text/html", "text/plain"], ["image/png", "text/plain"]]
    assert [entry["learning_rate"] for entry in entries if entry["kind"] == "train"] == [0.001, 0.004]
    assert [entry["examples"] for entry in entries if entry["kind"] == "eval"] == [1, 2]
