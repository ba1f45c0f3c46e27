"""Networks and batches that take the fast paths, for tests."""

import dataclasses

import pytest
import torch

from ipu_t5 import SGD, TorchEstimator
from ipu_t5.core import versions
from ipu_t5.core.batch import Batch
from ipu_t5.core.lengths import BatchShape, Lengths
from ipu_t5.decoding.search import Prompt
from ipu_t5.models.t5 import T5
from ipu_t5.training.objective import Objective, T5Workload
from tests import tiny
from tests.simulated_graphs import simulated_gpu
from tests.tiny import EOS_ID

WIDE_HEADS = dataclasses.replace(tiny.T5_1_0, d_kv=64, num_heads=2)  # Short targets use absorbed cross-attention.
LABELLED = [tiny.example(inputs, targets) for inputs, targets in [(30, 2), (31, 3), (60, 1), (64, 4)]]
SEARCHES = [{}, {"beam_size": 3, "n_best": 3}, {"temperature": 1.0, "n_best": 2}]
needs_onednn = pytest.mark.skipif(not versions._x86_features(), reason="needs x86 and a recent torch")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_float16 = pytest.mark.skipif(torch.__version__ < "2.3", reason="needs float16 on a CPU")

FLOAT16_MAX = 65504
# Factors for matrices of a gated block. The last one's input or output then outgrows float16.
OVERFLOWS = {
    "gate product": {"1.DenseReluDense.wi_0": 500, "1.DenseReluDense.wi_1": 500, "1.DenseReluDense.wo": 1},
    "feed-forward output": {"1.DenseReluDense.wi_0": 100, "1.DenseReluDense.wi_1": 100, "1.DenseReluDense.wo": 500},
    "attention output": {"0.SelfAttention.v": 1000, "0.SelfAttention.o": 500},
}

UNEVEN = [tiny.example(*pair) for pair in [(5, 1), (30, 40), (2, 2), (9, 1), (17, 33), (4, 1), (12, 3), (25, 1)]]


def predictor(network, device="cpu", precision="float32"):
    return TorchEstimator(device, precision).predictor(network, Lengths(64, 64))


def generate_as_on_a_gpu(network, prompts, options):
    """Generates on the CPU, but from padded and recorded steps."""
    with simulated_gpu():
        return predictor(network).generate(prompts, options)


def talkative(architecture):
    """A network and prompts whose outputs end at different steps, some after the caches have grown."""
    network = T5.random(dataclasses.replace(architecture, tie_word_embeddings=False, scale_decoder_outputs=False), 0)
    with torch.no_grad():
        network.lm_head.weight[EOS_ID] *= 2
    return network.eval(), [Prompt(tiny.example(n, 1).inputs, seed=n) for n in (60, 41, 41, 20, 9, 3)]


def overflowing(network, place):
    """The network with weights scaled for one of `OVERFLOWS`, and the projection at which that shows."""
    for name, factor in OVERFLOWS[place].items():
        projection = network.encoder.block[0].layer.get_submodule(name)
        projection.weight.detach().mul_(factor)
    return network, projection


def tokens_of(results):
    return [[hypothesis.tokens for hypothesis in best] for best in results]


def one_step(estimator, architecture=tiny.T5_1_0):
    """Returns the new weights, and the bytes that were kept for the backward pass."""
    network, kept = T5.random(architecture, seed=0), []
    workload = T5Workload(network, Objective(), BatchShape(5, {"inputs": 70, "targets": 66}, False))
    trainer = estimator.trainer(workload, SGD(), 0, None)

    def count(tensor):
        kept.append(tensor.numel() * tensor.element_size())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        trainer.run(0, [Batch([[example] for example in (tiny.example(70, 66), *LABELLED)])], [0.1])
    trainer.close()
    assert not any("forward" in vars(module) for module in network.modules())
    return network.cpu().state_dict(), sum(kept)
