import shutil

import pytest
import torch

from ipu_t5.core import hub

# As many layers as t5-small, so that the pages' pipeline cuts fit.
SIZES = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_heads": 2, "num_layers": 6}
_MODELS = (hub.T5_SMALL, "google/flan-t5-small", "google/flan-t5-base", "google/flan-t5-xl")


@pytest.fixture(scope="session")
def tiny_hub(tmp_path_factory):
    """A hub cache in which each model that the manual names is one tiny random T5, with the real vocabulary."""
    import transformers

    cache, model, commit = tmp_path_factory.mktemp("hub"), tmp_path_factory.mktemp("model"), "0" * 40
    torch.manual_seed(0)
    config = transformers.T5Config(**SIZES, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(model)
    for name in ("spiece.model", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hub.fetch(hub.T5_SMALL, [name]), model / name)
    for name in _MODELS:
        folder = cache / f"models--{name.replace('/', '--')}"
        shutil.copytree(model, folder / "snapshots" / commit)
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text(commit)
    return cache
