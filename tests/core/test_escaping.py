"""Users' text stays text in a terminal, in a file's name and in a spreadsheet."""

import csv

import ipu_t5
from ipu_t5.core.logging import log
from ipu_t5.data.text_files import write_table
from tests import tiny


def test_messages_show_control_codes_and_keep_their_own_lines(said):
    text = "a\x1b[2J\x9b\r\u202eb 100%s\n\tŁódź"
    log.info(text)
    expected = r"a\x1b[2J\x9b\r\u202eb 100%s" + "\n\tŁódź"
    assert expected in said() and str(ipu_t5.UserError(text)) == expected


def test_a_splits_name_leads_nowhere_but_into_the_run(make_model, tmp_path):
    model = make_model("runs/one")
    for split in ("../../test", "/test"):
        model.eval(ipu_t5.add_task("odd", {split: tiny.pairs(2)}), split=split, max_length=1)
    assert [path.parent.parent for path in tmp_path.rglob("*_inputs")] == [model.model_dir] * 2


def test_a_table_has_no_formula_and_no_shifted_cell(tmp_path):
    write_table(tmp_path / "table.tsv", [['"Open quote', "=1+1", -0.5], ["a\tb\nc", " @SUM(A1)", "-ish"]])
    with (tmp_path / "table.tsv").open(newline="") as file:
        rows = list(csv.reader(file, "excel-tab"))
    assert rows == [['"Open quote', "'=1+1", "-0.5"], ["a b c", "' @SUM(A1)", "'-ish"]]
