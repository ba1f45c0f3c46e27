"""Runs each page's examples in order, in a folder that holds only the reader's own files.

They run as written, but small: on a tiny T5, with a few rows of data, short lengths and few steps.
"""

import contextlib
import re
import shlex
import sys

import gin
import huggingface_hub.constants
import pytest

import ipu_t5
from ipu_t5 import cli
from ipu_t5.cli.arguments import make_parser
from ipu_t5.compat import command as mesh_command
from ipu_t5.data import dates
from ipu_t5.training import run_settings
from tests.estimators.ipu import stand_in
from tests.manual import inputs
from tests.manual.conftest import SIZES
from tests.manual.pages import PAGES, examples

MAX_STEPS = 4  # A call that asks for more makes one.
MAX_TOKENS = 16
COMMANDS = {"ipu-t5": cli.main, "ipu_t5_mesh_transformer": mesh_command.main}
ON_IPUS = ("docs/ipu.md",)

# A pattern that an example starts with, and why it doesn't run here. Anything else must run.
NOT_RUN = {
    r"make ": "It installs into a new environment. .ci/run calls the test and lint targets.",
    r"(python3.8 -m venv|pip install) ": "It changes the environment.",
    r"\. \$SDK/": "It needs the Poplar SDK.",
    r"poprun ": "It needs a pod. tests/estimators/distributed/test_two_hosts.py runs two instances on stand-ins.",
    r"torchrun ": "It needs 8 processes or more. tests/estimators/distributed/ runs a few.",
    r"(import ipu_t5\s+estimator = )?ipu_t5.DistributedEstimator": "Its layout needs 8 processes or more.",
    r"(export FIRST=\$\(scontrol|srun) ": "It needs a Slurm cluster.",
    r"hf auth login|ipu-t5 export .*--push_to_hub": "It needs an account. tests/checkpoints/test_hub.py uses a mock.",
    r"ipu-t5 serve |curl |import openai|\[Unit\]|upstream ": "It needs a server. tests/serving/ starts them.",
    r"tensorboard ": "It serves until it is stopped. tests/checkpoints/test_history.py reads the events.",
    r"python -m venv onnx-env|onnx-env/|from optimum\.onnxruntime ": "It needs an environment with Transformers 4.",
    r"python convert_hf_to_gguf|llama-completion ": "It needs llama.cpp. test_llama_cpp_files.py checks what it reads.",
    r"python examples/snips": "It trains for 45 minutes. tests/decoding/test_structured.py runs it on a tiny model.",
    r"python examples/": "tests/trainer/test_examples.py runs these scripts, on less data.",
}

EXAMPLES = [example for page in PAGES for example in examples(page)]


def is_run(example):
    return not any(re.match(pattern, example.code) for pattern in NOT_RUN)


def test_each_example_runs_or_has_a_reason_not_to():
    for example in filter(is_run, EXAMPLES):
        is_known = example.language in ("python", "gin") or example.code.split()[0] in COMMANDS
        assert is_known, f"{example.page}:{example.line} can't be run. Give its reason in NOT_RUN."
    assert [pattern for pattern in NOT_RUN if not any(re.match(pattern, each.code) for each in EXAMPLES)] == []


def test_the_flags_given_to_torchrun_exist():
    launched = [example.code.partition(" -m ipu_t5 ")[2] for example in EXAMPLES if example.language == "sh"]
    assert [make_parser().parse_args(shlex.split(flags, comments=True)) for flags in launched if flags]


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize("page", sorted({example.page for example in EXAMPLES if is_run(example)}))
def test_page(page, small_world, monkeypatch):
    stand_in.machine.reset()
    monkeypatch.setitem(sys.modules, "poptorch", stand_in if page in ON_IPUS else None)
    names = {"__name__": "__main__"}
    with fresh_registries():
        for example in filter(is_run, examples(page)):
            if example.language == "python":  # The blank lines make a traceback point into the page.
                exec(compile("\n" * (example.line - 1) + example.code, page, "exec"), names)
            elif example.language == "gin":
                with fresh_registries():
                    ipu_t5.parse_gin(bindings=example.code)
            else:
                program, *words = shlex.split(example.code, comments=True)
                with fresh_registries():
                    assert COMMANDS[program](words) == 0, f"{page}:{example.line} failed."


@pytest.fixture
def small_world(tmp_path, monkeypatch, tiny_hub):
    """A working folder with the reader's files, offline, in which models, data, lengths and runs are all small."""
    from ipu_t5.compat.mesh import bundled_gin_files  # Loads seqio.

    inputs.write_readers_files(tmp_path / "work")
    inputs.write_public_sets(tmp_path / "data")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(sys, "path", list(sys.path))  # The commands add their working folder.
    monkeypatch.setenv("HOME", str(tmp_path))  # For ~/.cache.
    monkeypatch.setenv("IPU_T5_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # The small client has no database.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tiny_hub))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setitem(
        bundled_gin_files.FILES, "models/t5.1.0.small.gin", "".join(f"{k} = {v}\n" for k, v in SIZES.items())
    )
    monkeypatch.setitem(dates._SPLITS, "validation", slice(0, 8))
    monkeypatch.setitem(dates._SPLITS, "train", slice(8, 72))
    train = ipu_t5.Model._train
    feature_lengths = run_settings.feature_lengths

    def train_briefly(model, tasks, initial, first_step, last_step, method, epochs=None):
        latest = model._loader.latest()
        reached = latest.step if latest else first_step
        last_step = reached + 1 if last_step and last_step > reached + MAX_STEPS else last_step
        return train(model, tasks, initial, first_step, last_step, method, epochs)

    def short_lengths(sequence_length):
        return {name: min(length, MAX_TOKENS) for name, length in feature_lengths(sequence_length).items()}

    monkeypatch.setattr(ipu_t5.Model, "_train", train_briefly)
    monkeypatch.setattr(run_settings, "feature_lengths", short_lengths)


@contextlib.contextmanager
def fresh_registries():
    """The Tasks and gin bindings of a new process, so that a command can't lean on the Python before it."""
    from ipu_t5 import tasks
    from ipu_t5.core.tensorflow import seqio

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gin.config, "_CONFIG", {})
        for registry in (seqio.TaskRegistry, seqio.MixtureRegistry):
            patch.setattr(registry, "_REGISTRY", {})
        tasks.register()
        yield
