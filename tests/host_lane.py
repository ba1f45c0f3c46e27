"""A pytest plugin that chooses the tests for an IPU host's stack. `.ci/host-lane` loads it.

That stack has Python 3.8, torch 2.0.1, Transformers 4.46, and the NumPy, seqio and safetensors of their time. It runs:

- the everyday tests in `STACK_DEPENDENT`, whose code leans on those libraries;
- one case of each everyday test in `ONE_CASE_EACH`, where every case builds a costly tf.data pipeline;
- the first few everyday tests of each other file, in one case each, to catch a call that the old libraries lack;
- every test that is marked `host`, slow or not.
"""

import collections
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
STACK_DEPENDENT = (
    "checkpoints",
    "core",
    "data/tables",
    "decoding",
    "estimators",
    "models",
    "nn",
    "optim",
    "release",
    "tokenizers",
    "trainer",
)
ONE_CASE_EACH = ("data/seqio",)
STACK_INDEPENDENT = ("manual",)
TESTS_PER_FILE = 3


def pytest_configure():
    for folder in STACK_DEPENDENT + ONE_CASE_EACH + STACK_INDEPENDENT:
        if not any((TESTS / folder).rglob("test_*.py")):
            raise pytest.UsageError(f"tests/{folder} has no tests. Name their new folder in tests/host_lane.py.")


def pytest_collection_modifyitems(config, items):
    chosen, others = [], []
    sampled = collections.defaultdict(set)  # From each file to the names of the test functions taken from it.
    for item in items:
        if item.get_closest_marker("host"):
            chosen.append(item)
        elif item.get_closest_marker("slow") or _is_in(item, STACK_INDEPENDENT):
            others.append(item)
        elif _is_in(item, STACK_DEPENDENT):
            chosen.append(item)
        elif item.originalname in sampled[item.path]:
            others.append(item)
        elif _is_in(item, ONE_CASE_EACH) or len(sampled[item.path]) < TESTS_PER_FILE:
            sampled[item.path].add(item.originalname)
            chosen.append(item)
        else:
            others.append(item)
    items[:] = chosen
    config.hook.pytest_deselected(items=others)


def _is_in(item, folders):
    return any(TESTS / folder in item.path.parents for folder in folders)
