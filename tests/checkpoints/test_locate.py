"""Models by their hub names, through huggingface_hub's own client and a hub on this machine."""

import json

import huggingface_hub.constants
import pytest

from ipu_t5 import UserError
from ipu_t5.checkpoints import tokenizer_files, weights
from ipu_t5.checkpoints.attachments import INFERENCE_FILE, OWN_FILES_KEY
from ipu_t5.checkpoints.locate import hub_name, locate_checkpoint
from ipu_t5.models.t5 import T5
from tests import tiny
from tests.tasks.local_hub import LocalHub

NAME = "someone/model"


@pytest.fixture
def hub(monkeypatch, tmp_path, pieces):
    """Serves a model whose config lists a file of ours that it lacks, as after Transformers has saved it again."""
    folder = tmp_path / "published"
    folder.mkdir()
    weights.write_network(folder, T5.random(tiny.T5_1_0, seed=0), max_length=9)
    tokenizer_files.write_vocabulary(folder, tokenizer_files.read_sentencepiece(pieces))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, OWN_FILES_KEY: [INFERENCE_FILE]}))
    with LocalHub() as server:
        server.pages = lambda: {f"/{NAME}/resolve/main/{path.name}": path.read_bytes() for path in folder.iterdir()}
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub_cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield server


def test_a_cached_model_makes_no_request(hub):
    first = locate_checkpoint(NAME)
    assert any(INFERENCE_FILE in path for path in hub.requests)
    hub.requests.clear()
    assert locate_checkpoint(NAME) == first
    assert hub.requests == []


def test_a_file_that_cannot_be_asked_for_is_not_taken_to_be_absent(hub, monkeypatch):
    for name in ("config.json", "model.safetensors", "spiece.model", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, name, endpoint=hub.address)

    def disconnected(*_, **__):
        raise huggingface_hub.utils.LocalEntryNotFoundError("No connection.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", disconnected)
    with pytest.raises(UserError, match=f"{INFERENCE_FILE}.*Check the connection"):
        locate_checkpoint(NAME)


def test_hub_names_are_told_from_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "mrpc").mkdir(parents=True)
    assert [hub_name(name) for name in (NAME, "t5-small")] == [NAME, "google-t5/t5-small"]
    paths = ("runs/mrpc", "runs/mrcp", "a/b/c", "./a", "a/spiece.model", "a/config.json", "a/model.ckpt-1")
    assert [name for name in paths if hub_name(name)] == []
