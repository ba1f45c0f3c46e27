"""`max_examples` takes a fair sample, whose score never replaces a fuller one."""

import json
from pathlib import Path

import pytest

import ipu_t5
from ipu_t5.data.seqio import eval_set
from tests.model.test_lengths import plain_task

BY_LABEL = [(f"cat {'dog ' * (index % 5)}", "red" if index < 100 else "blue") for index in range(200)]


@pytest.mark.parametrize("kind", ["file", "seqio", "large seqio"])
def test_a_sample_is_spread_over_a_sorted_split_and_stays_the_same(make_model, tmp_path, monkeypatch, kind):
    task = ipu_t5.add_task("plain", {"validation": BY_LABEL}) if kind == "file" else plain_task(BY_LABEL)
    if kind == "large seqio":
        monkeypatch.setattr(eval_set, "ENDLESS_ROWS", 50)
    for name in ("first", "second"):
        make_model().eval(task, summary_dir=tmp_path / name, max_examples=40, max_length=1)
    first, second = ((tmp_path / name / "plain_targets").read_text().split() for name in ("first", "second"))
    assert first == second and len(first) == 40 and 12 <= first.count("red") <= 28


def test_a_sample_leaves_the_fuller_result_and_its_files(make_model):
    task = ipu_t5.add_task("t", {"train": [("cat", "red")], "validation": BY_LABEL})
    model = make_model(learning_rate_schedule=0.05)
    model.train(task, 10)
    full, quick = (model.eval(task, max_examples=count)[0]["accuracy"] for count in (None, 7))
    assert full == 50 != quick
    entries = map(json.loads, (model.model_dir / "metrics.jsonl").read_text().splitlines())
    assert [entry["examples"] for entry in entries if entry["kind"] == "eval"] == [200, 7]
    assert "| 200 | greedy | accuracy | 50" in Path(model.export(), "README.md").read_text()
    folder = model.model_dir / "validation_eval"
    assert [len((place / "t_10_outputs").read_text().split()) for place in (folder, folder / "sample_of_7")] == [200, 7]
