"""Fixtures and settings for all tests."""

import gc
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

os.environ["NO_GCE_CHECK"] = "true"  # Keeps TensorFlow and TFDS from probing for a cloud metadata server.
os.environ["OMP_NUM_THREADS"] = "1"  # Idle threads of NumPy and scikit-learn would spin on the other worker's core.

import gin
import huggingface_hub.constants
import huggingface_hub.file_download
import hypothesis
import pytest
import torch

import ipu_t5
from ipu_t5 import cli
from ipu_t5.core import versions
from ipu_t5.nn.kernels import sparse
from tests import tiny
from tests.estimators.ipu import stand_in
from tests.mock_hub import MockHub

ROOT = Path(__file__).parent.parent
PYTHONPATH = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "startup")])  # For the processes that tests start.
DATA_DIR = Path(os.environ.get("IPU_T5_DATA_DIR") or ROOT.parent / "shared" / "data")
add_task = ipu_t5.add_task.without_loading_seqio  # A few files alone then start in a third of the time.

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)  # Tiny models only lose by threads.


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """Keeps a test from depending on the environment, the processor or another test's gin bindings."""
    monkeypatch.delenv("IPU_T5_DATA_DIR", raising=False)
    monkeypatch.setattr(versions, "cpu_has_bfloat16", lambda: False)  # So that "auto" rounds alike on every CPU.
    yield
    gin.clear_config()


@pytest.fixture
def data_dir(monkeypatch):
    """Points IPU_T5_DATA_DIR at the public data sets."""
    if not (DATA_DIR / "glue").is_dir():
        pytest.skip("needs the public data sets: set IPU_T5_DATA_DIR")
    monkeypatch.setenv("IPU_T5_DATA_DIR", str(DATA_DIR))
    return DATA_DIR


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    """A tiny SentencePiece file."""
    return tiny.write_pieces(tmp_path_factory.mktemp("pieces") / "tiny.model")


@pytest.fixture
def make_model(tmp_path, pieces):
    """Makes tiny float32 models on the CPU. Calls with the same `name` share a model_dir."""

    def make(name="run", model_spec=tiny.T5_1_0, **settings):
        return tiny.model(tmp_path / name, pieces, model_spec, **settings)

    return make


@pytest.fixture
def task():
    """The name of a small registered Task."""
    return add_task("words", {"train": tiny.pairs(200), "validation": tiny.pairs(12, seed=1)}).name


@pytest.fixture
def run_python(tmp_path):
    """Runs Python in a new process in `tmp_path`, with this checkout importable."""

    def run(*arguments, check=True, **environment):
        inherited = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
        finished = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env={**inherited, "PYTHONPATH": PYTHONPATH, "OMP_NUM_THREADS": "1", **environment},
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )
        assert not check or finished.returncode == 0, finished.stderr
        return finished

    return run


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `ipu-t5` in `tmp_path`, with gin as fresh as in a new process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, status=0):
        gin.clear_config()
        capsys.readouterr()
        found = cli.main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def model_hub(monkeypatch, tmp_path):
    """An empty hub for models on this machine, an empty cache, and no login. No other address can be reached."""
    look_up = socket.getaddrinfo

    def only_the_mock(host, port, *others, **options):
        if (host, port) != server.server_address:
            pytest.fail(f"A request left the mock hub, for {host}:{port}.")
        return look_up(host, port, *others, **options)

    with MockHub() as server:
        monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        settings = {
            "ENDPOINT": server.address,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub_cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no_token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
        }
        for name, value in settings.items():
            for module in (huggingface_hub.constants, huggingface_hub.file_download):  # Older releases copy some there.
                monkeypatch.setattr(module, name, value, raising=False)
        yield server


@pytest.fixture
def usual_signals():
    """Restores Python's default signal handlers, since whatever started pytest may have had it ignore Ctrl-C."""
    others = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
    usual = {signal.SIGINT: signal.default_int_handler, **dict.fromkeys(others, signal.SIG_DFL)}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    assert {number: signal.signal(number, handler) for number, handler in before.items()} == usual


@pytest.fixture
def poptorch(monkeypatch):
    """Puts the stand-in in poptorch's place, on a pretend machine of 16 IPUs."""
    for name in ("POPTORCH_IPU_MODEL", "POPTORCH_SMALL_IPU_MODEL", "POPTORCH_CACHE_DIR", "OMPI_COMM_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setitem(sys.modules, "poptorch", stand_in)
    stand_in.machine.reset()
    yield stand_in
    stand_in.machine.reset()


@pytest.fixture
def no_poptorch(monkeypatch):
    """Makes importing poptorch fail."""
    monkeypatch.setitem(sys.modules, "poptorch", None)


@pytest.fixture
def said(caplog):
    """Returns all that the library has logged so far."""
    return lambda: caplog.text


@pytest.fixture
def without_native_kernels(monkeypatch):
    monkeypatch.setenv("IPU_T5_KERNELS", "none")


@pytest.fixture
def always_sparse(monkeypatch):
    """Forces the sparse feed-forward, which a random network is too dense for. Returns a list, one item per use."""
    found = []
    build = sparse.ActiveNeurons.__init__
    monkeypatch.setattr(sparse, "_MAX_ACTIVE_SHARE", 1.0)
    monkeypatch.setattr(sparse, "_MAX_THREADS", 10**6)
    monkeypatch.setattr(sparse.ActiveNeurons, "__init__", lambda *given: found.append(build(*given)))
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory, pieces):
    """A tiny model that has been trained for 60 steps."""
    add_task("first_words", {"train": tiny.pairs(200)})
    model = tiny.model(tmp_path_factory.mktemp("trained"), pieces, learning_rate_schedule=0.03, batch_size=16)
    model.train("first_words", 60)
    return model


def pytest_collection_finish():
    """Hides the libraries' million objects from the garbage collector. They never die, and are slow to walk."""
    gc.freeze()
    gc.set_threshold(20_000)
