"""Every module can be imported, those that the library loads only on demand included."""

import importlib
import pkgutil
import sys

import pytest

import ipu_t5


@pytest.mark.host
def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(ipu_t5.__path__, "ipu_t5.")]
    assert {"ipu_t5.model", "ipu_t5.tasks", "ipu_t5.estimators.ipu.estimator"} <= set(names)
    failures = {}
    for name in names:
        needs_newer_python = sys.version_info < (3, 10) and name.startswith("ipu_t5.serving.")
        if name != "ipu_t5.__main__" and not needs_newer_python:  # Importing the first runs the command.
            try:
                importlib.import_module(name)
            except Exception as error:
                failures[name] = error
    assert failures == {}
