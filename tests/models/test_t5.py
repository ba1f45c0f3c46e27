"""Our T5 against Transformers', and its two layouts against each other."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from ipu_t5.checkpoints.weights import read_network, write_network
from ipu_t5.core.batch import Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.models.losses import SummedLoss, TokenLoss, token_losses
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import fixed_row_features, flat_features
from ipu_t5.nn.layouts import FixedShapeLayout, flat_layouts
from tests import tiny
from tests.models.reference import our_logits, their_outputs

ARCHITECTURES = {
    "1.0": tiny.T5_1_0,
    "1.1": tiny.T5_1_1,
    "mT5": dataclasses.replace(tiny.T5_1_1, model_type="mt5"),
    "UMT5": tiny.UMT5,
    "MADLAD's ids": dataclasses.replace(tiny.T5_1_1, pad_token_id=1, eos_token_id=2, decoder_start_token_id=4),
    "exact GELU": dataclasses.replace(tiny.T5_1_1, dense_act_fn="gelu"),
    "ByT5's shallow decoder": dataclasses.replace(tiny.T5_1_1, num_layers=3, num_decoder_layers=1),
    "tied but unscaled": dataclasses.replace(tiny.T5_1_0, scale_decoder_outputs=False),
}
example_lengths = st.lists(st.tuples(st.integers(1, 70), st.integers(1, 40)), min_size=1, max_size=7)


def loss_and_gradients(network, features):
    network.eval().zero_grad()
    loss = SummedLoss(network, z_loss=1e-2, label_smoothing=0.1)(**features)
    loss.backward()
    return {"loss": loss.detach(), **{name: parameter.grad.clone() for name, parameter in network.named_parameters()}}


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_transformers_computes_our_logits_and_we_read_back_what_it_saves(architecture, tmp_path):
    network = T5.random(architecture, seed=0)
    examples = [tiny.example(3, 5), tiny.example(200, 150), tiny.example(1, 1)]  # Past the last position bucket.
    write_network(tmp_path, network, max_length=8)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected = torch.cat([output.logits[0] for output in their_outputs(theirs, examples)])
    torch.testing.assert_close(our_logits(network, examples), expected, atol=1e-4, rtol=0)

    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="20KB")
    assert (tmp_path / "theirs" / "model.safetensors.index.json").exists()
    torch.testing.assert_close(our_logits(read_network(tmp_path / "theirs"), examples), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", [tiny.T5_1_0, tiny.T5_1_1, tiny.UMT5], ids=["1.0", "1.1", "UMT5"])
def test_gradients_match_transformers(architecture, tmp_path):
    network, examples = T5.random(architecture, seed=1).eval(), [tiny.example(9, 4), tiny.example(30, 17)]
    write_network(tmp_path, network, max_length=8)
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    sum(output.loss * len(e.targets) for output, e in zip(their_outputs(theirs, examples), examples)).backward()
    SummedLoss(network)(**flat_features(examples, tiny.T5_1_0)).backward()
    for name, parameter in network.named_parameters():
        torch.testing.assert_close(parameter.grad, theirs.get_parameter(name).grad, atol=1e-4, rtol=1e-4)


@given(lengths=example_lengths, kind=st.sampled_from(["1.0", "1.1", "UMT5"]), per_row=st.integers(2, 4))
def test_flat_fixed_rows_and_packed_rows_give_the_same_loss_and_gradients(lengths, kind, per_row):
    network = T5.random(ARCHITECTURES[kind], seed=2)
    examples = [tiny.example(*pair, seed=index) for index, pair in enumerate(lengths)]
    packed = [examples[start : start + per_row] for start in range(0, len(examples), per_row)]
    expected = loss_and_gradients(network, flat_features(examples, tiny.T5_1_0))
    for rows in ([[example] for example in examples], [*packed, []]):
        room = Lengths(max(sum(len(e.inputs) for e in row) for row in rows), 2 + sum(t for _, t in lengths))
        found = loss_and_gradients(network, fixed_row_features(rows, room, tiny.T5_1_0))
        torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "features",
    [
        lambda examples: flat_features(examples, tiny.T5_1_0),
        lambda examples: fixed_row_features([examples], Lengths(20, 20), tiny.T5_1_0),
    ],
)
def test_an_example_is_blind_to_its_neighbours(features):
    loss = TokenLoss(T5.random(tiny.T5_1_1, seed=3).eval())
    first, second = (
        loss(**features([tiny.example(5, 4, seed), tiny.example(6, 3), tiny.example(4, 7, seed)])).flatten()
        for seed in (1, 2)
    )
    assert torch.equal(first[4:7], second[4:7])
    assert not torch.equal(first[:4], second[:4])


def test_a_prefix_is_read_but_not_scored_and_weights_scale_tokens():
    loss, whole = TokenLoss(T5.random(tiny.T5_1_0, seed=4).eval()), tiny.example(6, 5)
    split = Example(whole.inputs, whole.targets[2:], weights=np.array([2.0, 0.0, 1.0]), prefix=whole.targets[:2])
    expected = loss(**flat_features([whole], tiny.T5_1_0)) * torch.tensor([0, 0, 2, 0, 1])
    torch.testing.assert_close(loss(**flat_features([split], tiny.T5_1_0)), expected)
    assert split.loss_tokens == 2


def test_token_losses_match_torchs_smoothing_and_meshs_z_loss():
    logits, targets = torch.randn(7, 11, generator=torch.Generator().manual_seed(0)) * 3, torch.arange(7)
    smoothed = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=0.2, reduction="none")
    torch.testing.assert_close(token_losses(logits, targets, 0.1, 0.2), smoothed + 0.1 * logits.logsumexp(-1) ** 2)


def test_dropout_is_shared_along_a_sequence_and_keeps_the_mean():
    torch.manual_seed(0)
    x = torch.ones(7, 4000, requires_grad=True)
    flat = flat_layouts([(3, 1), (4, 1)], torch.device("cpu"))[0].dropout(x, 0.25)
    flat.sum().backward()
    assert torch.equal(x.grad, flat)
    rows = FixedShapeLayout(torch.ones(2, 3)).dropout(torch.ones(2, 3, 4000), 0.25).flatten(0, 1)
    for dropped in (flat, rows):
        assert torch.equal(dropped[0], dropped[2]) and not torch.equal(dropped[2], dropped[3])
        assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
        assert dropped.mean().item() == pytest.approx(1, abs=0.03)


def test_a_long_example_doesnt_pad_the_short_ones():
    encoder, _ = flat_layouts([(10, 2)] * 30 + [(500, 2)], torch.device("cpu"))
    assert [tuple(ids.shape) for ids in encoder.segment_ids] == [(30, 10), (1, 500)]


def test_initial_weights_have_meshs_spreads():
    sizes = dataclasses.replace(tiny.T5_1_1, d_model=256, d_kv=64, num_heads=2, d_ff=1024, num_layers=1)
    weights = dict(T5.random(sizes, seed=0).named_parameters())
    truncated = 0.8796  # The spread of a standard normal cut at 2.
    expected = {
        "shared": 1,
        "encoder.block.0.layer.0.SelfAttention.q": (256 * 64) ** -0.5,
        "encoder.block.0.layer.0.SelfAttention.k": 256**-0.5,
        "encoder.block.0.layer.0.SelfAttention.o": 128**-0.5,
        "encoder.block.0.layer.1.DenseReluDense.wo": truncated * 1024**-0.5,
        "lm_head": truncated * 256**-0.5,
    }
    assert {name: weights[f"{name}.weight"].std().item() for name in expected} == pytest.approx(expected, rel=0.02)
