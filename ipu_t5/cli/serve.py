"""`ipu-t5 serve`: any model that `load` takes, over HTTP."""

from __future__ import annotations

import dataclasses
import importlib.util
import sys

from ipu_t5.checkpoints.decoding_defaults import DecodingDefaults
from ipu_t5.cli.arguments import Flags
from ipu_t5.cli.predict import load_model
from ipu_t5.core.checks import UNSET, local_path
from ipu_t5.core.errors import NotInstalledError, UserError
from ipu_t5.core.processes import under_torchrun
from ipu_t5.serving.limits import Limits

_OLDEST_PYTHON = (3, 10)


def serve(flags: Flags) -> None:
    """Runs the command, until it is stopped."""
    if "source" not in flags["load"]:
        raise UserError("Give --model: a run, a checkpoint, an export, an adapter or a hub name.")
    if under_torchrun():
        raise UserError("A server is one process. Start one for each device, behind a load balancer.")
    _check_installed()
    from ipu_t5.serving.server import Server
    from ipu_t5.serving.service import Service

    limits, source = Limits(**flags["Limits"]), flags["load"]["source"]
    with Server(**flags["Server"]) as server:
        model = load_model(flags, flags["serve"].get("checkpoint", UNSET), seed=None)
        if flags["DecodingDefaults"]:
            config = dataclasses.replace(model.runner.config, decoding=DecodingDefaults())
            model.runner = dataclasses.replace(model.runner, config=config)
        server.run(Service(model, flags["serve"].get("name") or _public_name(source), limits))


def _public_name(source: str) -> str:
    """A hub name, or the last part of a path."""
    path = local_path(source)
    return path.resolve().name if path.exists() else source


def _check_installed() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        raise NotInstalledError("Serving needs Python 3.10 or later. Copy the run or an export there.")
    for library in ("fastapi", "prometheus_client", "uvicorn"):
        if not importlib.util.find_spec(library):
            raise NotInstalledError(
                f"Serving needs {library}, which isn't installed. Run `pip install 'ipu_t5[serve]'`."
            )
