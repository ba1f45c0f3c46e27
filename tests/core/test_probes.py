"""Each fast path falls back on its plain form when torch's operation is missing, raises or gives another result."""

import pytest
import torch
from torch.nn import functional as F

from ipu_t5 import TorchEstimator
from ipu_t5.core import versions
from ipu_t5.core.probes import probe
from ipu_t5.core.versions import cpu_has_bfloat16
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.models import losses
from ipu_t5.nn.kernels import dense, onednn, sparse
from ipu_t5.optim import foreach, optimizers
from tests.fast_paths import LABELLED, WIDE_HEADS, needs_onednn, one_step, predictor, talkative, tokens_of


def train():
    return one_step(TorchEstimator("cpu", "float32", recompute=True))[0]


def infer():
    network, prompts = talkative(WIDE_HEADS)
    running = predictor(network)
    scores = torch.tensor(running.score(LABELLED))
    return scores, tokens_of(running.generate(prompts[3:], SearchConfig(beam_size=2, max_length=6)))


def operation(owner, name, job, said, *marks):
    return pytest.param(owner, name, job, said, id=f"{name}-{said}", marks=marks)


OPERATIONS = [
    operation(torch.ops.mkldnn, "_linear_pointwise", train, "oneDNN's matrix product", needs_onednn),
    operation(F, "scaled_dot_product_attention", infer, "fused attention", needs_onednn),
    operation(torch.sparse, "sampled_addmm", train, "sparse feed-forward"),
    operation(torch.sparse, "sampled_addmm", infer, "sparse attention"),
    operation(torch, "segment_reduce", infer, "sparse attention"),
    operation(torch.ops.aten, "native_layer_norm_backward", train, "RMSNorm"),
    operation(torch, "log_softmax", train, "head and loss"),
    operation(torch, "_foreach_add_", train, "multi-tensor"),
    operation(torch, "_foreach_norm", train, "multi-tensor"),
]


def forget_trials():
    for module in (versions, losses, dense, onednn, sparse, foreach, optimizers):
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()
    cpu_has_bfloat16.cache_clear()


@pytest.fixture(autouse=True)
def untried():
    forget_trials()
    yield
    forget_trials()


def raising(_):
    def call(*arguments, **keywords):
        raise TypeError("its signature has changed")

    return call


def disagreeing(original):
    def call(*arguments, **keywords):
        result = original(*arguments, **keywords)
        if original.__name__.endswith("_"):
            return arguments[0][0].mul_(1.1)
        if isinstance(result, (list, tuple)):
            return [1.1 * result[0], *result[1:]]
        return 1.1 * result

    return call


@pytest.mark.usefixtures("without_native_kernels")
@pytest.mark.parametrize(("owner", "name", "job", "path"), OPERATIONS)
def test_a_broken_operation_changes_no_result(owner, name, job, path, always_sparse, monkeypatch, said):
    monkeypatch.setattr(dense, "_MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(versions, "onednn_is_faster", lambda: bool(versions._x86_features()))
    expected, original = job(), getattr(owner, name)
    assert "Doing without" not in said()
    for count, broken in enumerate([None, raising(original), disagreeing(original)], 1):
        forget_trials()
        monkeypatch.setattr(owner, name, broken)
        torch.testing.assert_close(job(), expected, atol=2e-3, rtol=1e-3)
        assert sum(path in line for line in said().splitlines() if "Doing without" in line) == count


@pytest.mark.skipif(not hasattr(torch, "_fused_adagrad_"), reason="needs a torch that fuses optimizers on a CPU too")
def test_the_trial_of_fused_adamw_tells_a_sound_kernel_from_a_broken_one(monkeypatch):
    assert optimizers._fused_adamw_works(torch.device("cpu"))
    forget_trials()
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *arguments, **keywords: None)
    assert not optimizers._fused_adamw_works(torch.device("cpu"))


@pytest.mark.skipif(not versions.TORCH_FUSES_ATTENTION, reason="needs torch 2.1")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sound_attention_passes_its_trial_in_every_precision(dtype):
    assert all(dense._fused_attention_works(torch.device("cpu"), dtype, gradients) for gradients in (False, True))


def test_a_processor_that_torch_fails_to_describe_gets_the_plain_kernels(monkeypatch):
    for name in ("get_capabilities", "_is_amx_tile_supported", "_is_avx512_bf16_supported"):
        monkeypatch.setattr(torch.cpu, name, raising(None), raising=False)
    assert not any([cpu_has_bfloat16(), versions.onednn_is_faster()])


def test_a_trial_runs_once_with_torchs_default_settings():
    seen = []

    @probe("a trial")
    def works(value):
        seen.append((torch.is_grad_enabled(), (torch.ones(1, 1) @ torch.ones(1, 1)).dtype))
        return [torch.tensor(value)], [torch.tensor(1.0)]

    with torch.inference_mode(), torch.autocast("cpu"):
        assert [works(1.0), works(1.0), works(torch.nan)] == [True, True, False]
    assert seen == [(True, torch.float32)] * 2
