"""A pytest plugin that chooses the tests for an IPU host's stack. `.ci/host-lane` loads it.

That stack has Python 3.8, torch 2.0.1, Transformers 4.46, and the NumPy, seqio and safetensors of their time. It runs:

- the everyday tests in `EVERY_CASE`, whose arithmetic or stored files depend on those libraries;
- those in `ONE_CASE_EACH`, whose code calls them, in their first case only;
- the first everyday test of each other file, to catch a call that the old libraries lack;
- every test that is marked `host`, slow or not.

Only a `host` test may load a pretrained model. Today's stack runs all the others.
"""

import collections
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
EVERY_CASE = ("core", "nn", "optim", "release")
ONE_CASE_EACH = ("checkpoints", "data/tables", "decoding", "estimators", "models", "tokenizers", "trainer")
STACK_INDEPENDENT = ("manual",)


def pytest_configure():
    for folder in EVERY_CASE + ONE_CASE_EACH + STACK_INDEPENDENT:
        if not any((TESTS / folder).rglob("test_*.py")):
            raise pytest.UsageError(f"tests/{folder} has no tests. Name their new folder in tests/host_lane.py.")


def pytest_collection_modifyitems(config, items):
    chosen, others = [], []
    taken = collections.defaultdict(set)  # From each file to the names of the test functions taken from it.
    for item in items:
        if item.get_closest_marker("host") or _is_wanted(item, taken[item.path]):
            taken[item.path].add(item.originalname)
            chosen.append(item)
        else:
            others.append(item)
    items[:] = chosen
    config.hook.pytest_deselected(items=others)


def _is_wanted(item, taken):
    if item.get_closest_marker("slow") or item.get_closest_marker("pretrained") or _is_in(item, STACK_INDEPENDENT):
        return False
    if _is_in(item, EVERY_CASE):
        return True
    return item.originalname not in taken if _is_in(item, ONE_CASE_EACH) else not taken


def _is_in(item, folders):
    return any(TESTS / folder in item.path.parents for folder in folders)
