"""float16 weights on the device. The stand-in multiplies in float32 and rounds each result."""

import contextlib

import numpy as np
import pytest
import torch

import ipu_t5
from ipu_t5.checkpoints.locate import locate_checkpoint, locate_vocabulary
from ipu_t5.checkpoints.weights import read_network
from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.nn import layers
from tests import tiny
from tests.estimators.ipu import runs
from tests.estimators.ipu.runs import LENGTHS, cpu, ipu, losses, network, train, weights
from tests.tiny import EOS_ID

pytestmark = pytest.mark.usefixtures("poptorch")


def test_training_follows_float32_with_optimums_recipe(poptorch):
    model = network(tiny.T5_1_1)
    records, state = train(ipu("float16", auto_loss_scaling=True), model, range(3))
    assert losses(records) == pytest.approx(losses(train(cpu(), network(tiny.T5_1_1), range(3))[0]), rel=2e-3)
    (executor,) = poptorch.machine.compiled
    assert executor.options.stochastic_rounding and executor.options.auto_loss_scaling
    assert executor.options.partials == executor.optimizer.accum_type == torch.float16
    types = {name.partition("___")[0]: tensor.dtype for name, tensor in state.tensors.items()}
    assert (types["Accl1"], types["Accl2"], weights(model).dtype) == (torch.float16, torch.float32, torch.float32)


def test_saved_weights_are_not_rescaled_and_untrained_ones_not_even_rounded():
    model, original = network(), network()
    train(ipu("float16"), model, range(0))
    ipu("float16").predictor(model, LENGTHS).score([tiny.example(3, 2)])
    assert torch.equal(weights(model), weights(original))

    train(ipu("float16"), model, range(1), schedule=lambda *_: 0.0, variable_filter="DenseReluDense")
    for (name, after), before in zip(model.named_parameters(), original.parameters()):
        assert torch.equal(after, before.half().float() if "DenseReluDense" in name else before)


def test_activations_beyond_float16_keep_their_size(monkeypatch, without_native_kernels):
    model, examples, peaks = network(tiny.T5_1_1), [tiny.example(9, 6), tiny.example(2, 1)], []
    feed_forward = model.encoder.block[0].layer["1"].DenseReluDense
    with torch.no_grad():
        for weight, factor in zip(feed_forward.parameters(), (100, 100, 20)):
            weight *= factor
    with feed_forward.register_forward_hook(lambda _, __, output: peaks.append(float(output.abs().max()))):
        expected = cpu().predictor(model, LENGTHS).score(examples)
    assert max(peaks) > 4 * 65504
    assert ipu("float16").predictor(model, LENGTHS).score(examples) == pytest.approx(expected, rel=2e-3)

    monkeypatch.setattr(layers.OutputProjection, "forward", lambda self, x: layers.Projection.forward(self, x.half()))
    assert not np.isfinite(ipu("float16").predictor(model, LENGTHS).score(examples)).all()  # The test has teeth.


@pytest.mark.pretrained
@pytest.mark.slow
@pytest.mark.host
def test_flan_t5_small_on_padded_rows():
    name = "google/flan-t5-small"
    model, vocabulary = read_network(locate_checkpoint(name).folder, 0.0), locate_vocabulary(name)
    pairs = [("Translate to German: The house is wonderful.", "Das Haus ist wunderbar."), ("Is fire hot?", "yes")]
    batch = Batch([[Example(*(np.array([*vocabulary.encode(text), EOS_ID]) for text in pair))] for pair in pairs])
    workload = runs.workload(model, 3, Lengths(48, 16), variable_filter="block.0.layer.0")  # One row is all padding.
    found = []
    for estimator in (cpu(), ipu("float16", micro_batch_size=3)):
        with contextlib.closing(estimator.trainer(workload, ipu_t5.AdamW(), 0, None)) as trainer:
            found.append(trainer.run(0, [batch], [0.0])[0].loss)
            assert all(tensor.float().isfinite().all() for tensor in trainer.state().tensors.values())
    assert found[1] == pytest.approx(found[0], rel=0.02)
