"""The optimizer step on one device."""

import os
import warnings
from unittest import mock

import pytest
import torch

import ipu_t5
from ipu_t5 import SGD, TorchEstimator
from ipu_t5.core.batch import Batch
from ipu_t5.core.lengths import BatchShape, Lengths
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.estimators.pytorch import allocator
from ipu_t5.models.losses import TokenLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import flat_features
from ipu_t5.optim.optimizers import Optimizer
from ipu_t5.training.objective import Objective, T5Workload
from tests import tiny
from tests.fast_paths import (
    LABELLED,
    UNEVEN,
    needs_gpu,
    one_step,
)


@pytest.mark.parametrize("layout", ["flat", "rows"])
def test_recomputing_keeps_less_and_changes_nothing_even_with_dropout(layout, always_sparse):
    (expected, usual), (found, kept) = (
        one_step(TorchEstimator("cpu", "float32", layout, recompute=recompute)) for recompute in (False, True)
    )
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)
    assert kept < usual / 3


def test_the_allocator_is_put_back_when_the_last_job_ends(monkeypatch):
    class Libc(dict):
        mallopt, malloc_trim = dict.__setitem__, staticmethod(lambda _: None)

    libc = Libc(made=True)
    monkeypatch.setattr(allocator, "_glibc", lambda: libc)
    monkeypatch.setattr(allocator, "_jobs", 0)
    with pytest.raises(KeyError), allocator.keeping_freed_memory(0):
        with allocator.keeping_freed_memory(2**60):
            pass
        assert libc[allocator._MMAP_MAX] == 0
        raise KeyError
    assert libc[allocator._MMAP_MAX] == 65536


@pytest.mark.parametrize("kind", [TorchEstimator, ipu_t5.DistributedEstimator])
@pytest.mark.parametrize("tune", [False, True])
@pytest.mark.parametrize("job", ["train", "score", "generate"])
def test_the_allocator_is_tuned_only_if_allowed(kind, tune, job, monkeypatch, without_native_kernels):
    libc = mock.Mock()
    monkeypatch.setattr(allocator, "_glibc", lambda: libc)
    monkeypatch.setattr(allocator, "_jobs", 0)
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in allocator._KERNEL_CACHES})
    before = dict(os.environ)
    estimator = kind(device="cpu", precision="float32", tune_allocator=tune)
    predictor = estimator.predictor(T5.random(tiny.T5_1_0, seed=0), Lengths(64, 64))
    if job == "train":
        one_step(estimator)
    elif job == "score":
        predictor.score(LABELLED)
    else:
        predictor.generate([Prompt(LABELLED[0].inputs)], SearchConfig(max_length=2))
    assert [libc.mallopt.called, libc.malloc_trim.called, os.environ != before] == [tune] * 3


@pytest.mark.parametrize("optimizer", [ipu_t5.Adafactor(max_grad_norm=0.1), ipu_t5.LAMB(), SGD()])
def test_a_step_reads_its_loss_and_its_gradients_norm_together(optimizer, monkeypatch):
    """Each read would be a wait on a GPU. The step counts are on the CPU, and are the only float64 tensors."""
    reads = []

    def counting(read):
        def counted(tensor):
            if tensor.dtype == torch.float32:
                reads.append(tensor.shape)
            return read(tensor)

        return counted

    workload = T5Workload(
        T5.random(tiny.T5_1_0, seed=0), Objective(), BatchShape(4, {"inputs": 64, "targets": 4}, False)
    )
    trainer = TorchEstimator("cpu", "float32", "rows", tune_allocator=False).trainer(workload, optimizer, 0, None)
    for name in ("item", "tolist", "__float__", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))
    trainer.run(0, [Batch([[example] for example in LABELLED])], [0.1])
    assert reads == [(2,)]


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("auto", 2e-2)])
@pytest.mark.parametrize("optimizer", [SGD(), ipu_t5.Adafactor(), ipu_t5.AdamW(max_grad_norm=0.1), ipu_t5.LAMB()])
def test_a_gpu_makes_a_cpus_step_and_waits_only_for_its_loss(precision, tolerance, optimizer):
    steady = tiny.T5_1_0.with_dropout(0)
    expected, _ = one_step(TorchEstimator("cpu", "float32"), steady)
    found, _ = one_step(TorchEstimator("cuda", precision), steady)
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)

    workload = T5Workload(
        T5.random(tiny.T5_1_0, seed=0), Objective(), BatchShape(4, {"inputs": 64, "targets": 4}, False)
    )
    trainer = TorchEstimator("cuda", precision).trainer(workload, optimizer, 0, None)
    trainer.run(0, [Batch([[example] for example in LABELLED])], [0.1])  # A probe waits, once in a process.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.run(1, [Batch([[example] for example in LABELLED])], [0.1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


class GradientDescent(Optimizer):
    """Adafactor would hide a gradient of the wrong size."""

    def build(self, parameters):
        return torch.optim.SGD(parameters, lr=1.0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("layout", ["flat", "rows"])
@pytest.mark.parametrize("split", [{"micro_batch_size": n} for n in (8, 4, 2, 1)] + [{"memory_gb": 0.0005}], ids=str)
def test_a_step_follows_the_token_mean_however_it_is_cut(device, layout, split):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    network, reference = (T5.random(tiny.T5_1_0.with_dropout(0), seed=0) for _ in range(2))
    mean = torch.cat(
        [TokenLoss(reference, z_loss=1e-4)(**flat_features([example], tiny.T5_1_0)) for example in UNEVEN]
    ).mean()
    mean.backward()

    workload = T5Workload(network, ipu_t5.Objective(), BatchShape(8, {"inputs": 32, "targets": 40}, pack=False))
    passes = []
    workload.module.register_forward_hook(lambda *_: passes.append(1))
    trainer = TorchEstimator(device, "float32", layout, **split).trainer(workload, GradientDescent(), 0, None)
    (update,) = trainer.run(0, [Batch([[example] for example in UNEVEN])], [1.0])

    assert len(passes) == 8 // split["micro_batch_size"] if "micro_batch_size" in split else len(passes) > 1
    assert update.loss == pytest.approx(mean.item(), rel=1e-5)
    for found, before in zip(network.parameters(), reference.parameters()):
        torch.testing.assert_close(before - found.cpu(), before.grad, atol=1e-5, rtol=1e-4)
