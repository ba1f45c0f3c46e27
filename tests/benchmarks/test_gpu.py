"""The GPU benchmark runs to its end, here on a CPU and with a tiny model."""

import re
import runpy
import sys

import pytest

from tests.conftest import ROOT

SPEED = r"([1-9][\d,]*) \(\1 to \1\)"  # With one round, the median is also the least and the greatest.


def read_table(markdown):
    header, _, *rows = (line.strip("| ").split(" | ") for line in markdown.splitlines())
    return header, rows


@pytest.mark.slow
def test_it_prints_a_speed_for_each_side_in_each_case(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--models", "tiny", "--device", "cpu", "--steps", "1", "--rounds", "1"])
    runpy.run_path(str(ROOT / "benchmarks" / "gpu.py"), run_name="__main__")

    _, *tables = capsys.readouterr().out.strip().split("\n\n")
    (training_header, training), (decoding_header, decoding) = map(read_table, tables)
    assert training_header[:3] == ["Training", "Batches", "Optimizer"]
    assert decoding_header[:3] == ["Decoding", "Inputs", "Beams"]
    batches = ("MRPC, 32 rows", "WMT, 32 rows", "WMT, 256 rows")
    assert [row[1:3] for row in training] == [[batch, name] for batch in batches for name in ("Adafactor", "AdamW")]
    assert [row[1:3] for row in decoding] == [["1", "1"], ["192", "1"], ["192", "4"]]
    for model, _, _, *speeds, ratio in training + decoding:
        ours, theirs = (int(re.fullmatch(SPEED, speed)[1].replace(",", "")) for speed in speeds)
        assert model == "tiny"
        assert float(ratio) == pytest.approx(ours / theirs, rel=0.05, abs=0.01)
