"""Structured output from several processes."""

import json

import pytest

import ipu_t5
from tests.estimators.distributed.cases import spread_over
from tests.estimators.distributed.launch import launch, needs_new_torch, results
from tests.tokenizers import families

pytest.importorskip("llguidance")
pytestmark = [pytest.mark.slow, needs_new_torch]

TEXTS = ["red cat", "a dog runs here", "blue"]
SCHEMA = {"type": "object", "properties": {"cat": {"type": "string"}}, "required": ["cat"]}


def predict(folder, estimator):
    model = ipu_t5.load(folder / "model", estimator=estimator)
    searches = ({}, {"beam_size": 2}, {"temperature": 1.0})
    return [model.predict(TEXTS, json_schema=SCHEMA, extractive=True, max_length=24, **search) for search in searches]


def on_two(folder):
    return predict(folder, spread_over(shards=2))


def test_each_process_gets_what_one_alone_would(tmp_path):
    families.write_model(tmp_path / "model", "codet5")
    alone = predict(tmp_path, ipu_t5.TorchEstimator("cpu", "float32"))
    assert results(launch(tmp_path, (on_two, 2))[0]) == [alone, alone]
    assert all(json.loads(output)["cat"] in text for outputs in alone for output, text in zip(outputs, TEXTS))
