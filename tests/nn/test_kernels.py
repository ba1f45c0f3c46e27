"""Each kernel against the plain arithmetic that it replaces. Fixed rows take none of them."""

import pytest
import torch

from ipu_t5.core import versions
from ipu_t5.core.lengths import Lengths
from ipu_t5.models import losses
from ipu_t5.models.losses import SummedLoss, TokenLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.attention import AbsorbedCrossAttention
from ipu_t5.nn.features import fixed_row_features, flat_features
from ipu_t5.nn.kernels import dense, sparse
from ipu_t5.nn.kernels.dense import fused_attention
from tests import tiny
from tests.fast_paths import (
    LABELLED,
    WIDE_HEADS,
)


def gradients(network, features, seed=0):
    network.zero_grad()
    torch.manual_seed(seed)
    loss = SummedLoss(network, z_loss=1e-2, label_smoothing=0.1)(**features)
    (0.5 * loss).backward()
    trained = {name: p.grad.clone() for name, p in network.named_parameters() if p.requires_grad}
    return {"loss": loss.detach(), **trained}


@pytest.mark.parametrize("kernels", ["", "none"], ids=["native", "PyTorch's"])
@pytest.mark.parametrize("frozen", ["nothing", "wi", "wo", "shared", "layer_norm"])
def test_all_kernels_at_once_give_the_gradients_of_fixed_rows(frozen, kernels, always_sparse, monkeypatch):
    monkeypatch.setenv("IPU_T5_KERNELS", kernels)
    monkeypatch.setattr(dense, "_MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(versions, "onednn_is_faster", lambda: bool(versions._x86_features()))
    monkeypatch.setattr(losses, "_MAX_CPU_LOGITS", 0)
    monkeypatch.setattr(losses, "_MIN_TOKENS", 3)
    network, flat = T5.random(WIDE_HEADS, seed=0).eval(), flat_features(LABELLED, tiny.T5_1_0)
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(frozen not in name)
    expected = gradients(network, fixed_row_features([[example] for example in LABELLED], Lengths(64, 4), tiny.T5_1_0))
    assert not always_sparse and AbsorbedCrossAttention.is_cheaper(
        WIDE_HEADS.num_heads, WIDE_HEADS.d_kv, flat["lengths"]
    )
    torch.testing.assert_close(gradients(network, flat), expected, atol=2e-4, rtol=1e-4)
    assert always_sparse


def test_skipping_zeros_drops_out_what_dense_products_do(always_sparse, monkeypatch):
    network, features = (
        T5.random(tiny.T5_1_0, seed=0).train(),
        flat_features([tiny.example(70, 66), *LABELLED], tiny.T5_1_0),
    )
    found = gradients(network, features)
    monkeypatch.setattr(sparse, "_MAX_ACTIVE_SHARE", 0.0)
    torch.testing.assert_close(found, gradients(network, features), atol=2e-4, rtol=1e-4)
    assert len(always_sparse) == 4


def test_a_nan_isnt_skipped_as_a_zero(always_sparse):
    network = T5.random(tiny.T5_1_0, seed=0)
    with torch.no_grad():
        network.get_parameter("encoder.block.0.layer.1.DenseReluDense.wi.weight")[0, 0] = torch.nan
    assert SummedLoss(network)(**flat_features(LABELLED, tiny.T5_1_0)).isnan() and always_sparse


def test_absorbed_attention_drops_out_as_much_as_the_usual_kind(monkeypatch):
    network, features = (
        T5.random(WIDE_HEADS.with_dropout(0.5), seed=0).eval(),
        flat_features(LABELLED[:1] * 400, tiny.T5_1_0),
    )
    network.get_submodule("decoder.block.1.layer.1.EncDecAttention").train()

    def moments():
        torch.manual_seed(0)
        with torch.no_grad():
            return torch.stack(torch.std_mean(TokenLoss(network)(**features).view(400, -1), 0))

    found = moments()
    monkeypatch.setattr(AbsorbedCrossAttention, "is_cheaper", lambda *_: False)
    torch.testing.assert_close(found, moments(), rtol=0.15, atol=0)


@pytest.mark.skipif(not versions.TORCH_FUSES_ATTENTION, reason="needs torch 2.1")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-2)])
def test_fused_attention_takes_the_bias_and_survives_a_query_that_sees_nothing(dtype, tolerance):
    torch.manual_seed(0)
    queries, keys, values, bias = torch.randn(4, 2, 3, 5, 5)
    bias[0, :, :, 3:] = bias[1, :, 4] = dense.SAFE_MASK
    found = fused_attention(queries.to(dtype), keys.to(dtype), values.to(dtype), bias.to(dtype)).float()
    expected = (queries @ keys.transpose(2, 3) + bias).softmax(-1) @ values
    torch.testing.assert_close(found[:, :, :4], expected[:, :, :4], atol=tolerance, rtol=0)
    assert found.isfinite().all()
