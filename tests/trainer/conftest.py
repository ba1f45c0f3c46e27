import pytest
import torch

from tests.trainer import tiny_models


@pytest.fixture(autouse=True)
def plain_convolutions(monkeypatch):
    """In torch 2.0.1, oneDNN gives garbage gradients for the tiny wav2vec2's convolutions, whoever trains it."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.fixture
def make(tmp_path):
    """`tiny_models.trainer`, writing to a temporary folder. Calls with the same `name` share it."""
    return lambda kind, name="run", **settings: tiny_models.trainer(kind, tmp_path / name, **settings)
