"""Weights that are read, drawn and written one at a time equal those that are held whole."""

import pytest
import safetensors.torch
import torch

from ipu_t5.checkpoints import weights
from ipu_t5.core import meta_tensors
from ipu_t5.models.t5 import T5
from tests import tiny


@pytest.mark.parametrize("architecture", [tiny.T5_1_0, tiny.T5_1_1])
def test_a_deferred_network_is_drawn_written_and_read_like_a_whole_one(architecture, tmp_path):
    expected = T5.random(architecture, seed=3)
    deferred = weights.random_network(architecture, seed=3, defer=True)
    assert all(parameter.is_meta for parameter in deferred.parameters())
    weights.write_network(tmp_path, deferred, max_length=8)
    written = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(written, dict(expected.named_parameters()), rtol=0, atol=0)

    read = weights.read_network(tmp_path, defer=True)
    assert all(parameter.is_meta for parameter in read.parameters())
    meta_tensors.materialize(read)
    meta_tensors.defer(read)
    assert all(parameter.is_meta for parameter in read.parameters())
    meta_tensors.materialize(read)
    torch.testing.assert_close(read.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert (read.lm_head.weight is read.shared.weight) == architecture.tie_word_embeddings


def test_scalars_and_mixed_types_are_written_one_at_a_time(tmp_path):
    values = {"half": torch.ones(3, dtype=torch.bfloat16), "step": torch.tensor(7.0).double(), "t": torch.rand(2, 3).T}
    deferred = {name: meta_tensors.deferred_tensor(x.shape, x.dtype, x.clone) for name, x in values.items()}
    weights.write_tensors(tmp_path / "file", deferred)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "file"), values, rtol=0, atol=0)
