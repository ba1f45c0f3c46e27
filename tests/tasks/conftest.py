import huggingface_hub.constants
import pytest

from ipu_t5 import tasks
from ipu_t5.core.tensorflow import seqio
from tests.tasks.local_hub import LocalHub


@pytest.fixture(autouse=True)
def only_built_in_tasks(monkeypatch):
    """Registries of their own, with sources that have read nothing yet."""
    for registry in (seqio.TaskRegistry, seqio.MixtureRegistry):
        monkeypatch.setattr(registry, "_REGISTRY", {})
    tasks.register()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty hub on this machine, and an empty cache."""
    with LocalHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub_cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield server


@pytest.fixture
def put(monkeypatch, tmp_path):
    """Writes a file under a new IPU_T5_DATA_DIR."""
    monkeypatch.setenv("IPU_T5_DATA_DIR", str(tmp_path / "data"))

    def write(name, text):
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return path

    return write
