"""Each line reaches the console once, and an application's own logging too, whatever was set up before it."""

import pytest

SAY = """
from ipu_t5.core.logging import log
log.info("one")
logging.info("Any such call gives the root logger a handler, if it has none.")
log.info("two")
log.warning("three")
"""
OURS = ["one", "two", "Warning: three"]


@pytest.mark.parametrize(
    ("set_up", "expected"),
    [
        ("", OURS),
        ("logging.basicConfig()", OURS),  # As in Colab.
        ("logging.basicConfig(format='app: %(message)s')", ["app: one", "app: two", "app: three"]),
        ("logging.basicConfig(level='ERROR')", []),
        ("from logging import handlers; logging.root.addHandler(handlers.BufferingHandler(9))", OURS),
        ("logging.getLogger('ipu_t5').setLevel('WARNING')", ["Warning: three"]),
    ],
)
def test_each_line_is_shown_once_at_the_applications_level(run_python, set_up, expected):
    assert run_python("-c", f"import logging\n{set_up}{SAY}").stderr.splitlines() == expected


def test_an_applications_log_file_gets_every_record(run_python, tmp_path):
    set_up = "logging.basicConfig(filename='app.log', format='%(name)s %(message)s')"
    assert run_python("-c", f"import logging\n{set_up}{SAY}").stderr.splitlines() == OURS
    assert (tmp_path / "app.log").read_text().splitlines() == ["ipu_t5 one", "ipu_t5 two", "ipu_t5 three"]


def test_absls_handler_shows_each_line_once(run_python):
    script = f"import logging\nfrom absl import app\napp.run(lambda _: exec({SAY!r}))"
    last_words = [line.split()[-1] for line in run_python("-c", script).stderr.splitlines()]
    assert [word for word in last_words if word in ("one", "two", "three")] == ["one", "two", "three"]
