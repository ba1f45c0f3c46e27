"""JSON as a target: columns of objects, and templates that spell JSON."""

import datetime
import json

import numpy as np
import pandas
import pytest

import ipu_t5
from ipu_t5 import UserError
from ipu_t5.data.held_out import SplitRecord
from ipu_t5.data.tables.templates import Template
from tests.data.tables.conftest import pairs
from tests.data.tables.test_sources import saved_every_way

AWKWARD = 'Joe\'s "Best" Diner\\\n\tŁódź {x}'


def test_a_column_of_objects_is_written_as_json(tmp_path):
    objects = [  # In the order of their keys, since an older pyarrow saves them so.
        {"at": {"x": 0.5}, "name": AWKWARD, "open": True, "seats": 2, "tags": ["a", "b"]},
        {"at": {"x": None}, "name": "7", "open": False, "seats": 0, "tags": []},
    ]
    lists = [[], [{"name": "a"}, {"name": "b"}]]
    frame = pandas.DataFrame({"text": ["one", "two"], "object": objects, "list": lists})
    for source in saved_every_way(frame, tmp_path):
        for column, values in (("object", objects), ("list", lists)):
            expected = [json.dumps(value, ensure_ascii=False) for value in values]
            assert [target for _, target in pairs(source, "text", column)] == expected
        assert pairs(source, "text", "object.seats") == [("one", "2"), ("two", "0")]


def test_values_that_json_lacks(save):
    row = {"text": "a", "y": {"day": datetime.date(2024, 2, 1), "gap": np.nan, "n": np.int64(3), 4: np.array([True])}}
    assert json.loads(pairs([row], "text", "y")[0][1]) == {"day": "2024-02-01", "gap": None, "n": 3, "4": [True]}
    as_written = '{"price": 1.50, "count": 2}'
    assert pairs(save("a.jsonl", f'{{"text": "a", "y": {as_written}}}\n'), "text", "y") == [("a", as_written)]
    for content, cause in (('{"n": Infinity}', "JSON can't"), ('{"n": 1, "n": 2}', "twice")):
        with pytest.raises(UserError, match=f"line 1: column 'y' .*{cause}"):
            pairs(save("b.jsonl", f'{{"text": "a", "y": {content}}}\n' * 2), "text", "y")
    with pytest.raises(UserError, match="JSON can't"):
        pairs([{"text": "a", "y": {"n": b"x"}}], "text", "y")


@pytest.mark.parametrize(
    ("cell", "value"),
    [(3, 3), ("2.5", 2.5), ("TRUE", True), (False, False), (None, None), ("", None), (["a"], ["a"]), ("007", "007")],
)
def test_a_json_template_escapes_its_cells(cell, value):
    rows = [{"text": "a", "name": AWKWARD, "value": cell}]
    ((_, target),) = pairs(rows, "text", '{"say \\"name\\"": "at {name}", "value": {value}}')
    assert target == json.dumps({'say "name"': f"at {AWKWARD}", "value": value}, ensure_ascii=False)


def test_only_a_template_of_json_escapes():
    rows = [{"text": "a", "name": AWKWARD}]
    for template in ('He said "{name}"', "[{name}]", '"{name}"'):
        assert pairs(rows, "text", template)[0][1] == template.replace("{name}", AWKWARD)
    assert pairs(rows, "text", '["{name}"]', lenient=True)[0][1] == f'["{AWKWARD}"]'  # As a run of 0.1.0 began.


def test_an_input_is_escaped_once_in_training_and_in_prediction():
    template, expected = '{"name": "{name}"}', json.dumps({"name": AWKWARD}, ensure_ascii=False)
    rows = [{"name": AWKWARD, "y": "a"}]
    assert ipu_t5.Dataset(rows, inputs=template, targets="y").open(SplitRecord()).pairs("train")[0][0] == expected
    assert ipu_t5.read_texts(rows, template) == [expected]
    assert Template(template, "inputs").fitted(expected) == expected


def test_braces_doubled_as_for_str_format_are_refused():
    rows = [{"text": "one", "name": "Joe"}]
    with pytest.raises(UserError, match="doubled braces"):
        pairs(rows, "text", '{{"name": "{name}"}}')
    assert list(pairs(rows, "text", '{"at": {"name": "{name}"}}')) == [("one", '{"at": {"name": "Joe"}}')]
