"""`make gpu-check` runs to its end, here on a CPU and with a tiny model, and reports a part that doesn't."""

import json
import re
import runpy

import pytest

from tests.conftest import ROOT

SCRIPT = ROOT / "benchmarks" / "gpu_check.py"
SPEED = r"([1-9][\d,]*) \(\1 to \1\)"  # With one round, the median is also the least and the greatest.


def rows_of(section):
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")][2:]


@pytest.mark.slow
def test_it_writes_the_tests_outcome_and_a_speed_for_each_setting(run_python, tmp_path):
    tests = ["--tests", "tests/nn/test_dropout.py"]
    run_python(SCRIPT, "--models", "tiny", "--device", "cpu", "--rounds", 1, "--minutes", 30, *tests)

    machine, tests, *timings = (tmp_path / "gpu-check.md").read_text().split("\n## ")
    assert "On the CPU" in machine and " passed" in tests
    assert [section.splitlines()[0] for section in timings] == ["Decoding, tiny", "Training, tiny"]
    for rows in map(rows_of, timings):
        speeds = {(case, name): int(re.fullmatch(SPEED, speed)[1].replace(",", "")) for case, name, speed, *_ in rows}
        assert len({case for case, name in speeds if name.startswith("ipu_t5")}) >= 3
        for case, name, _, ratio, _ in rows:
            best = max(speed for key, speed in speeds.items() if key[0] == case and key[1].startswith("Transformers"))
            assert float(ratio) == pytest.approx(speeds[case, name] / best, rel=0.05, abs=0.01)


@pytest.mark.parametrize(
    ("ending", "seconds", "is_sound", "words"),
    [("import time; time.sleep(60)", 2, True, "time ran out"), ("raise KeyError('why')", 60, False, "KeyError: 'why'")],
)
def test_a_part_that_hangs_or_crashes_keeps_its_rows_so_far(ending, seconds, is_sound, words):
    check = runpy.run_path(str(SCRIPT))
    result = json.dumps({"case": "WMT", "setting": "ipu_t5", "speeds": [1000], "warm_up": 1})
    lines, found = check["section"]("Training", check["run"](["-S", "-c", f"print({result!r}); {ending}"], seconds))
    assert rows_of("\n".join(lines)) == [["WMT", "ipu_t5", "1,000 (1,000 to 1,000)", "", "1.0"]]
    assert found == is_sound and words in "\n".join(lines)


@pytest.mark.slow
def test_tests_that_are_stopped_havent_passed_and_report_their_failures_so_far(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_two.py").write_text(
        "import time\ndef test_wrong():\n    raise KeyError('why')\ndef test_endless():\n    time.sleep(600)\n"
    )
    check = runpy.run_path(str(SCRIPT))
    outcome = check["run"](["-m", "pytest", "--rootdir", tmp_path, tmp_path], 8)
    lines, is_sound = check["section"]("Tests", outcome)
    assert not is_sound and "KeyError: 'why'" in "\n".join(lines) and "time ran out" in lines[-1]


def test_it_names_the_packages_that_are_missing(run_python):
    finished = run_python("-S", SCRIPT, check=False)
    assert finished.returncode == 1 and "pip install gin-config hypothesis" in finished.stderr
