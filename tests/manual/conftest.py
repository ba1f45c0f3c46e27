"""A hub cache of tiny models, for the manual's pages and notebooks."""

import shutil

import pytest
import torch

from ipu_t5.core import hub
from tests.tiny import EOS_ID

# As many layers as t5-small, so that the pages' pipeline cuts fit.
SIZES = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_heads": 2, "num_layers": 6}
_MODELS = (hub.T5_SMALL, "google/flan-t5-small", "google/flan-t5-base", "google/flan-t5-xl")
_COMMIT = "0" * 40
_POSITIVE_ID = 1465  # "positive", in T5's vocabulary.


@pytest.fixture(scope="session")
def tiny_hub(tmp_path_factory):
    """A hub cache in which each model that the manual names is one tiny T5, with the real vocabulary."""
    import transformers

    cache = tmp_path_factory.mktemp("hub")
    model = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    network = transformers.T5ForConditionalGeneration(transformers.T5Config(**SIZES, decoder_start_token_id=0))
    _teach_to_stop(network)
    network.save_pretrained(model)
    for name in ("spiece.model", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hub.fetch(hub.T5_SMALL, [name]), model / name)
    for name in _MODELS:
        folder = cache / f"models--{name.replace('/', '--')}"
        shutil.copytree(model, folder / "snapshots" / _COMMIT)
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text(_COMMIT)
    return cache


def _teach_to_stop(network):
    """Trains it to write one word and EOS. Random weights never stop, and would decode 512 steps for each text."""
    optimizer = torch.optim.Adam(network.parameters(), lr=0.1)
    labels = torch.tensor([[_POSITIVE_ID, EOS_ID]] * 8)
    for _ in range(30):
        network(input_ids=torch.randint(3, 32000, (8, 6)), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
