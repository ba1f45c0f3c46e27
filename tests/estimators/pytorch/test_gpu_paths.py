"""A GPU's training step, taken on the CPU: its results, its launches and waits, and its compiled blocks.

No CUDA kernel runs here. `tests/estimators/test_cuda.py` has the tests that need a GPU.
"""

import collections
import contextlib
import dataclasses
import functools

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import ipu_t5
from ipu_t5.core import gpu_paths, versions
from ipu_t5.core.lengths import BatchShape
from ipu_t5.data.table_task import RowReader
from ipu_t5.estimators.optimizer_step import OptimizerStep
from ipu_t5.estimators.pytorch import block_compiler
from ipu_t5.models.losses import TokenLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import flat_features
from ipu_t5.nn.layouts import PackedRowsLayout, flat_layouts
from ipu_t5.training.objective import T5Workload
from tests import tiny
from tests.estimators.test_cuda import ARCHITECTURES, batch, network_of, on, train, trainer_of

CPU = torch.device("cpu")
needs_packing = pytest.mark.skipif(not versions.TORCH_FUSES_ATTENTION, reason="needs torch 2.1")
needs_compiler = pytest.mark.skipif(not versions.TORCH_COMPILES_BLOCKS, reason="needs torch 2.8")
ONE_LAYER = dataclasses.replace(tiny.T5_1_1, num_layers=1)


def as_on_a_gpu(*off):
    return gpu_paths.overridden("cpu", off)


def like_wmt(seed, rows=32):
    """A batch with the lengths of newstest2013, in t5-small's tokens."""
    generator = np.random.default_rng(seed)
    lengths = generator.lognormal(np.log([29, 30]), [0.46, 0.62], (rows, 2)).clip(2, 512).astype(int)
    return batch(seed, lengths.tolist())


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["1.0", "1.1", "CAE", "UMT5"])
def test_losses_and_updates_are_the_cpu_paths(name, lora):
    architecture = {**ARCHITECTURES, "UMT5": tiny.UMT5}[name]
    expected = train(network_of(architecture, lora=lora), on("cpu"))
    with as_on_a_gpu():
        found = train(network_of(architecture, lora=lora), on("cpu"))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("off", gpu_paths.NAMES)
def test_turning_a_path_off_changes_the_launches_and_not_the_result(off):
    if not versions.TORCH_FUSES_RMS_NORM and off in ("fused norm", "packed attention"):
        pytest.skip("needs a recent torch")
    architecture = dataclasses.replace(ONE_LAYER, d_model=128, d_ff=512)  # Too wide for a CPU to stack.

    def trained(*off):
        with as_on_a_gpu(*off):
            train(network_of(ONE_LAYER), on("cpu"))  # The probes run once.
            with Launches() as launches:
                return train(network_of(architecture), on("cpu"), optimizer=ipu_t5.LAMB(eps=1e-3)), launches.counts

    (expected, usual), (found, launches) = trained(), trained(off)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    assert launches != usual


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_gradients_in_16_bits_are_near_the_cpu_paths(precision, tolerance):
    if not versions.TORCH_COMPILES_BLOCKS:
        pytest.skip("needs a torch whose CPU kernels take 16 bits")

    def gradients():
        network = network_of(tiny.T5_1_1)
        TokenLoss(network)(**flat_features(batch(0).examples, tiny.T5_1_1)).sum().backward()
        return {name: parameter.grad for name, parameter in network.named_parameters()}

    expected = gradients()
    with as_on_a_gpu(), torch.autocast("cpu", getattr(torch, precision)):
        found = gradients()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() < tolerance * gradient.norm(), name


def test_dropout_spreads_the_losses_as_on_a_cpu_and_is_the_same_when_recomputed():
    network = network_of(ONE_LAYER, dropout=0.3).train()
    features = flat_features([tiny.example(9, 3)] * 1500, ONE_LAYER)

    def moments():
        torch.manual_seed(0)
        with torch.no_grad():
            return torch.stack(torch.std_mean(TokenLoss(network)(**features).view(1500, -1), 0))

    expected = moments()
    with as_on_a_gpu():
        torch.testing.assert_close(moments(), expected, rtol=0.08, atol=0)
        first, again = (train(network_of(dropout=0.3), on("cpu", recompute=recompute)) for recompute in (False, True))
    torch.testing.assert_close(again, first, atol=1e-6, rtol=0)


@needs_packing
@pytest.mark.parametrize(
    ("lengths", "shapes"),
    [
        ([(70, 3), (58, 2), (100, 3), (20, 2)], [(2, 128), (2, 32)]),
        ([(5, 129), (200, 100), (3, 3)], [(1, 256), (1, 256)]),
        ([(600, 50), (600, 50)], [(2, 1024), (2, 256)]),
    ],
)
def test_examples_are_packed_into_one_block_and_come_back_in_order(lengths, shapes):
    with as_on_a_gpu():
        layouts = flat_layouts(lengths, CPU)
    for layout, sizes, shape in zip(layouts, zip(*lengths), shapes):
        tokens = torch.arange(1.0, sum(sizes) + 1)
        (block,), (segments,) = layout.to_blocks(tokens), layout.segment_ids
        assert block.shape == shape and torch.equal(block > 0, segments > 0)
        assert torch.equal(layout.from_blocks([block]), tokens)


def test_one_very_long_example_doesnt_widen_the_rows_of_many_short_ones():
    with as_on_a_gpu():
        assert not isinstance(flat_layouts([(20, 20)] * 4000 + [(2000, 20)], CPU)[0], PackedRowsLayout)


class Launches(TorchDispatchMode):
    """Counts the operations that would each launch a kernel on a GPU, and those that would wait for it."""

    NO_KERNEL = frozenset({"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "scalar_tensor"})
    WAITING = frozenset({"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "repeat_interleave"})

    def __init__(self):
        super().__init__()
        self.counts, self.waits = collections.Counter(), 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name = operation.overloadpacket.__name__
        indices = arguments[1] if name in ("index", "index_put", "index_put_") else ()
        self.waits += name in self.WAITING or any(each is not None and each.dtype == torch.bool for each in indices)
        if name.startswith("_foreach") and not takes_cudas_fast_path(arguments):
            self.counts[name] += len(arguments[0])
        elif not (operation.is_view or name in self.NO_KERNEL or operation.namespace == "profiler"):
            self.counts[name] += 1
        if name in ("mm", "bmm") and arguments[0].dtype == torch.bfloat16:  # Which most processors emulate, slowly.
            return operation(*(tensor.float() for tensor in arguments)).bfloat16()
        return operation(*arguments, **keywords or {})


def takes_cudas_fast_path(arguments):
    """`check_fast_path_restrictions`, of ATen's ForeachUtils.h, but stricter: every tensor must be contiguous."""
    lists = [each for each in arguments if isinstance(each, list)]
    tensors = [tensor for each in lists for tensor in each]
    if any(map(torch.is_tensor, arguments)) or not all(map(torch.is_tensor, tensors)):
        return False
    are_alike = all(len({tensor.shape for tensor in group}) == 1 for group in zip(*lists))
    has_one_type = len({tensor.dtype for tensor in tensors}) == 1 and tensors[0].is_floating_point()
    return are_alike and has_one_type and all(tensor.is_contiguous() for tensor in tensors)


@pytest.mark.slow
@needs_packing
def test_a_step_of_t5_small_has_at_most_2300_launches_18_attention_calls_and_one_wait(monkeypatch):
    """The count is too high: attention and the norms, which a GPU fuses, are many operations here."""
    calls = []

    def counting(name, function, counts=lambda *_: True):
        def counted(*arguments, **keywords):
            calls.extend([name] * counts(*arguments))
            return function(*arguments, **keywords)

        return counted

    workload = T5Workload(
        T5.random(ipu_t5.Architecture(), 0), ipu_t5.Objective(), BatchShape(32, {"inputs": 512, "targets": 512}, False)
    )
    estimator = on("cpu", precision="bfloat16", memory_gb=5)  # A third of the smallest GPUs.
    with as_on_a_gpu(), contextlib.closing(estimator.trainer(workload, ipu_t5.Adafactor(), 0, None)) as trainer:
        with Launches():
            trainer.run(0, [like_wmt(0, rows=2)], [1e-3])  # The probes run, and the optimizer makes its state.
        monkeypatch.setattr(F, "scaled_dot_product_attention", counting("attention", F.scaled_dot_product_attention))
        for name in (
            "tolist",
            "numpy",
            "cpu",
        ):  # These reach no dispatcher. The step counts, in float64, stay on the host.
            read = counting("read", getattr(torch.Tensor, name), lambda tensor: tensor.dtype != torch.float64)
            monkeypatch.setattr(torch.Tensor, name, read)
        with Launches() as launches:
            trainer.run(1, [like_wmt(1)], [1e-3])
    assert sum(launches.counts.values()) <= 2300, launches.counts
    assert calls.count("attention") == 18
    assert calls.count("read") + launches.waits == 1


@pytest.fixture
def compile_with(monkeypatch):
    """Gives `torch.compile` another backend."""
    return lambda backend: monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))


@pytest.mark.slow
@needs_compiler
def test_a_hundred_varied_batches_compile_at_most_8_whole_graphs(compile_with, said):
    """The blocks are compiled with `fullgraph`, so a graph break would be an error, and the run would give up."""
    graphs, runs = [], []
    compile_with(lambda graph, _: graphs.append(graph) or (lambda *inputs: runs.append(1) or graph(*inputs)))
    estimator = on("cpu", compile_blocks=True)
    with as_on_a_gpu(), trainer_of(network_of(tiny.T5_1_1, dropout=0.1), estimator) as trainer:
        for step in range(100):
            trainer.run(step, [like_wmt(step, rows=8 + step % 9)], [1e-3])
    assert "without torch.compile" not in said()
    assert 2 < len(graphs) <= 8
    assert len(runs) >= 95 * 4  # A batch that fits in one row runs uncompiled.


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("architecture", "lora", "settings"),
    [
        (dataclasses.replace(tiny.T5_1_0, num_layers=1), False, {"recompute": True}),
        (dataclasses.replace(tiny.UMT5, num_layers=1), True, {"precision": "bfloat16"}),
    ],
    ids=["recomputed", "UMT5 with LoRA in bfloat16"],
)
def test_compiled_blocks_make_the_same_steps_with_the_same_dropout(architecture, lora, settings, compile_with, said):
    def trained(compile_blocks):
        network = network_of(architecture, dropout=0.2, lora=lora)
        with trainer_of(network, on("cpu", compile_blocks=compile_blocks, **settings)) as trainer:
            return [
                trainer.run(step, [batch(step, [(70, 40)] * 2)], [0.05])[0].loss for step in range(2)
            ], network.state_dict()

    compile_with("aot_eager")
    with as_on_a_gpu():
        torch.testing.assert_close(trained(True), trained(False), atol=1e-3 if lora else 1e-5, rtol=1e-4)
    assert "Compiling" in said() and "without torch.compile" not in said()


def _failing(function):
    def fail(*_):
        raise RuntimeError("no compiler")

    return fail


def _failing_backward(function):
    def run(*arguments):
        result = function(*arguments)
        result.register_hook(_failing(None))
        return result

    return run


@needs_compiler
@pytest.mark.parametrize(
    ("compiler", "reason"),
    [
        (_failing, "RuntimeError: no compiler"),
        (_failing_backward, "RuntimeError: no compiler"),
        (lambda function: lambda *arguments: function(*arguments) * torch.nan, "differs from the uncompiled"),
        (
            lambda function: lambda block, x, context: function(block, x.detach(), context),
            "differs from the uncompiled",
        ),
    ],
    ids=["error", "error in the backward pass", "NaN", "wrong gradient"],
)
def test_a_compiler_that_fails_or_is_wrong_leaves_no_trace_in_the_run(compiler, reason, monkeypatch, said):
    monkeypatch.setattr(block_compiler, "_compiled_copy", compiler)
    with as_on_a_gpu():
        found, expected = (train(network_of(ONE_LAYER, 0.1), on("cpu", compile_blocks=each)) for each in (True, False))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert said().count("without torch.compile") == 1 and reason in said()


@needs_compiler
@pytest.mark.parametrize(
    ("setting", "last_step", "is_gpu", "compiles"),
    [(None, 10**9, True, True), (None, 50, True, False), (False, 10**9, True, False), (True, 10**9, False, False)],
)
def test_only_a_long_run_on_a_gpu_compiles_by_default(setting, last_step, is_gpu, compiles, monkeypatch):
    compiled = []
    monkeypatch.setattr(block_compiler, "_TIMED_STEPS", 2)
    monkeypatch.setattr(block_compiler, "_compiled_copy", lambda function: compiled.append(step) or function)
    device = as_on_a_gpu() if is_gpu else contextlib.nullcontext()
    with device, trainer_of(network_of(ONE_LAYER), on("cpu", compile_blocks=setting)) as trainer:
        trainer.look_ahead(last_step)
        for step in range(3):
            trainer.run(step, [like_wmt(0, 8)], [0.01])
    assert compiled == ([2, 2] if compiles else [])


def test_the_next_batch_is_read_before_the_wait_and_a_resumed_run_skips_none(make_model, task, monkeypatch):
    events = []

    def noting(owner, name, event):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: events.append(event) or function(*arguments))

    with as_on_a_gpu():
        make_model("resumed").train(task, 2)
        resumed = make_model("resumed").train(task, 3)
        noting(RowReader, "_example", "r")
        noting(OptimizerStep, "run", "W")
        straight = make_model("straight").train(task, 3)
    assert "".join(events) == "rrrr" + "rrrrW" + "rrrrW" + "W"
    assert resumed[-1]["loss"] == straight[-1]["loss"]


def test_a_row_that_cant_be_read_ahead_fails_in_its_own_turn():
    def make_example(position, turn):
        raise ipu_t5.UserError("A broken row.")

    reader = RowReader("rows", [range(3)], make_example, seed=0)
    reader.read_ahead(2)
    assert reader.tell() == 0
    with pytest.raises(ipu_t5.UserError, match="broken row"):
        next(reader)
