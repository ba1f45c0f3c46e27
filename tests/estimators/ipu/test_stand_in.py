"""Each of poptorch's rules, broken on purpose, to show that the stand-in notices."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.estimators.ipu import stand_in as poptorch
from tests.estimators.ipu.stand_in.machine import Error

pytestmark = pytest.mark.usefixtures("poptorch")
X = torch.ones(2, 4)
LABELS = torch.zeros(2, dtype=torch.int64)


class Toy(nn.Module):
    def __init__(self, function=lambda toy, x: poptorch.identity_loss(toy.b(toy.a(x)), "sum"), blocks=()):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(4, 4, bias=False) for _ in range(3))
        self.register_buffer("cache", torch.zeros(2, 4))
        self.register_buffer("count", torch.zeros(2, dtype=torch.int64))
        self.plain = torch.ones(4)
        self.function = function
        for name, ipu in zip("abc", blocks):
            poptorch.BeginBlock(getattr(self, name), name, ipu_id=ipu)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def options(accumulation=1, replicas=1, iterations=1, strategy=None):
    made = poptorch.Options().replicationFactor(replicas).deviceIterations(iterations)
    made.Training.gradientAccumulation(accumulation)
    return made.setExecutionStrategy(strategy or poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))


def trainer(toy=None, **settings):
    toy = toy or Toy()
    optimizer = poptorch.optim.AdamW([toy.a.weight, toy.b.weight], lr=0.1)
    return poptorch.trainingModel(toy, options(**settings), optimizer)


def through_three(toy, x):
    return poptorch.identity_loss(toy.c(toy.b(toy.a(x))), "sum")


def outside_a_block(toy, x):
    with poptorch.Block("only", ipu_id=0):
        x = toy.a(x)
    return x + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda toy, x: x.nan_to_num(), "Unsupported op: aten::nan_to_num"),
        (lambda toy, x: x.tril(), "Unsupported op: aten::tril"),
        (lambda toy, x: x[x > 0], "boolean mask"),
        (lambda toy, x: x * x.sum().item(), "can't read a tensor"),
        (lambda toy, x: x * len(x.tolist()), "can't read a tensor"),
        (lambda toy, x: x if x.sum() > 0 else -x, "can't read a tensor"),
        (lambda toy, x: x[: x.sum().long()], "can't read a tensor|_local_scalar_dense"),
        (lambda toy, x: x + toy.plain, "still on the CPU"),
        (lambda toy, x: x + torch.as_tensor([1.0]), "still on the CPU"),
        (lambda toy, x: x.bfloat16(), "no bfloat16"),
        (lambda toy, x: setattr(toy, "cache", x + 1), "is reassigned"),
        (lambda toy, x: F.cross_entropy(x, x.argmax(1), label_smoothing=0.1), "label_smoothing"),
        (lambda toy, x: F.cross_entropy(x, x.argmax(1), weight=x[0]), "label_smoothing or weight"),
        (lambda toy, x: poptorch.serializedMatMul(x, x.t(), poptorch.MatMulSerializationMode(3), 3), "doesn't divide"),
        (outside_a_block, "outside every Block"),
    ],
)
def test_what_cannot_be_traced(function, message):
    with pytest.raises(Error, match=message):
        poptorch.inferenceModel(Toy(function))(X)


def test_a_constant_may_use_ops_that_data_may_not():
    output = poptorch.inferenceModel(Toy(lambda toy, x: x * torch.ones(2, 4, device=x.device).tril()))(X)
    assert output.sum() == 3


@pytest.mark.parametrize("changed", [(torch.ones(3, 4), 2), (X.half(), 2), (X, 3)])
def test_inputs_cannot_change(changed):
    executor = poptorch.inferenceModel(Toy(lambda toy, x, factor: x * factor))
    executor(X, 2)
    with pytest.raises(Error, match="doesn't recompile"):
        executor(*changed)


def test_the_mode_is_fixed_at_tracing_and_integers_come_back_narrow():
    toy = Toy(lambda toy, x: x.long() * toy.training)
    executor = poptorch.inferenceModel(toy)
    executor(X)
    toy.eval()
    assert executor(X).all() and executor(X).dtype == torch.int32


@pytest.mark.parametrize("tensor", [torch.ones(3, 4), torch.tensor(1.0)])
def test_every_input_is_split_by_rows(tensor):
    with pytest.raises(Error, match="multiple of 2"):
        poptorch.inferenceModel(Toy(lambda toy, x: x), options(replicas=2))(tensor)


def test_options_freeze():
    given = options()
    poptorch.inferenceModel(Toy(), given)
    with pytest.raises(Error, match="frozen"):
        given.deviceIterations(2)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda given: given.deviceIteration(2),
        lambda given: given.deviceIterations("2"),
        lambda given: given.replicationFactor(0),
        lambda given: given._Popart.set("outlineTreshold", 1.0),
        lambda given: given.setAvailableMemoryProportion({"0": 0.2}),
        lambda given: given.setAvailableMemoryProportion({"IPU0": "0.2"}),
        lambda given: given.Precision.setPartialsType(torch.bfloat16),
        lambda given: given.Training.gradientAccumulation(2).deviceIterations(2),
        lambda given: given.deviceIterations(value=2),
        lambda given: setattr(given, "replicas", 2),
        lambda given: poptorch.TensorLocationSettings().useOnChipStorage(0),
        lambda given: poptorch.PipelinedExecution(auto_stage=poptorch.AutoStage.AutoIncrement),
        lambda given: poptorch.inferenceModel(Toy(), vars(given)),
    ],
)
def test_options_are_checked(mistake):
    with pytest.raises((Error, AttributeError, TypeError)):
        mistake(poptorch.Options())


def test_inference_cannot_accumulate():
    with pytest.raises(Error, match="accumulation of 1"):
        poptorch.inferenceModel(Toy(), options(accumulation=2))


@pytest.mark.parametrize(
    ("replicas", "rounding", "message"),
    [(3, False, "not a power of two"), (3, True, "aren't divisible"), (128, True, "at most 64"), (32, True, "acquire")],
)
def test_numbers_of_ipus(replicas, rounding, message):
    with pytest.raises(Error, match=message):
        poptorch.inferenceModel(Toy(), options(replicas=replicas).autoRoundNumIPUs(rounding))(torch.ones(replicas, 4))


def test_a_return_to_the_first_ipu_counts_toward_the_least_accumulation():
    with pytest.raises(Error, match="at least 5"):
        trainer(Toy(through_three, (0, 1, 0)), accumulation=4)(torch.ones(4, 4))
    assert trainer(Toy(through_three, (0, 1, 0)), accumulation=5)(torch.ones(5, 4)).shape == (1,)


def test_pipelined_inference_needs_iterations_and_sharded_does_not():
    with pytest.raises(Error, match="at least 2 device iterations"):
        poptorch.inferenceModel(Toy(blocks=(0, 1)), options())(X)
    assert poptorch.inferenceModel(Toy(blocks=(0, 1)), options(strategy=poptorch.ShardedExecution()))(X).isfinite()


def test_default_stage_numbers_fall_back():
    with pytest.raises(Error, match="earlier stage"):
        trainer(Toy(through_three, (0, 1, 0)), accumulation=5, strategy=poptorch.PipelinedExecution())(torch.ones(5, 4))


def test_calling_a_module_again_reenters_its_stage():
    toy = Toy(lambda toy, x: poptorch.identity_loss(toy.a(toy.b(toy.a(x))), "sum"), (0, 1))
    with pytest.raises(Error, match="earlier stage"):
        trainer(toy, accumulation=5)(torch.ones(5, 4))


def test_a_parameter_cannot_be_used_on_two_ipus():
    toy = Toy(lambda toy, x: poptorch.identity_loss(toy.b(toy.a(x)) @ toy.a.weight, "sum"), (0, 1))
    with pytest.raises(Error, match=r"a\.weight is used on IPUs \[0, 1\]"):
        trainer(toy, accumulation=3)(torch.ones(3, 4))


def test_a_module_begins_one_block():
    with pytest.raises(Error, match="already in a block"):
        poptorch.BeginBlock(Toy(blocks=[0]).a, "again", ipu_id=1)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logits, y: logits.sum(), "exactly one final loss, not 0"),
        (lambda logits, y: 2 * F.cross_entropy(logits, y), "raw cross entropy"),
        (lambda logits, y: poptorch.identity_loss(logits, "sum") + F.cross_entropy(logits, y), "final loss, not 2"),
        (lambda logits, y: poptorch.identity_loss(logits, "none"), "scalar"),
    ],
)
def test_there_is_one_final_scalar_loss(loss, message):
    with pytest.raises(Error, match=message):
        trainer(Toy(lambda toy, x, y: loss(toy.b(toy.a(x)), y)))(X, LABELS)


def test_a_cross_entropy_may_feed_the_final_loss():
    toy = Toy(lambda toy, x, y: poptorch.identity_loss(2 * F.cross_entropy(toy.b(toy.a(x)), y), "none"))
    expected = toy(X, LABELS).item()
    assert trainer(toy)(X, LABELS).item() == pytest.approx(expected)


def test_training_returns_only_the_last_micro_batch_by_default():
    toy, rows = Toy(), torch.arange(12.0).reshape(3, 4)
    last = toy(rows[2:]).item()
    assert trainer(toy, accumulation=3)(rows).tolist() == pytest.approx([last])


def test_only_its_own_optimizers_and_their_state():
    toy = Toy()
    with pytest.raises(Error, match="Unsupported optimizer"):
        poptorch.trainingModel(toy, options(), torch.optim.Adagrad(toy.parameters()))
    with pytest.raises(Error, match="tuple"):
        poptorch.optim.AdamW(toy.parameters(), betas=[0.9, 0.99])
    with pytest.raises(Error, match="Only an IPU optimizer's state"):
        poptorch.optim.AdamW(toy.parameters()).load_state_dict(torch.optim.AdamW(toy.parameters()).state_dict())
    assert poptorch.optim.AdamW(toy.parameters()).param_groups[0]["weight_decay"] == 0.01


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("LAMB", {"max_grad_norm": None}, "Unexpected arguments"),
        ("AdamW", {"max_weight_norm": 1.0}, "Unexpected arguments"),
        ("AdamW", {"accum_type": torch.bfloat16}, "float16 or float32"),
        ("AdamW", {"lr": torch.tensor(0.1)}, "lr must be a number"),
        ("AdamW", {"weight_decay": -1.0}, "weight_decay must be a number"),
        ("SGD", {}, "lr must be a number"),
        ("SGD", {"lr": 0.1, "max_grad_norm": 1.0}, "would clip SGD's velocity"),
    ],
)
def test_each_optimizer_takes_only_its_own_settings(name, settings, message):
    toy = Toy()
    with pytest.raises((Error, TypeError), match=message):
        poptorch.trainingModel(toy, options(), getattr(poptorch.optim, name)(toy.parameters(), **settings))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (lambda toy: [], "empty"),
        (lambda toy: [{"params": [toy.a.weight]}] * 2, "more than one group"),
        (lambda toy: Toy().parameters(), "that the model lacks"),
    ],
)
def test_an_optimizer_has_the_models_parameters_once(parameters, message):
    toy = Toy()
    with pytest.raises(Error, match=message):
        poptorch.trainingModel(toy, options(), poptorch.optim.AdamW(parameters(toy))).compile(X)


def test_weights_must_be_contiguous_and_large_ones_need_a_file(monkeypatch):
    toy = Toy()
    toy.a.weight = nn.Parameter(torch.ones(4, 4).t())
    with pytest.raises(Error, match="isn't contiguous"):
        poptorch.inferenceModel(toy)(X)
    monkeypatch.setattr(poptorch.machine, "protobuf_bytes", 100)
    with pytest.raises(Error, match="saveInitializersToFile"):
        poptorch.inferenceModel(Toy())(X)


def test_a_rate_must_be_sent():
    executor = trainer()
    executor(X)
    executor.optimizer.param_groups[0]["lr"] = 0.5
    with pytest.raises(Error, match="never sent"):
        executor(X)


def test_a_rate_sent_before_attaching_is_lost():
    executor = trainer()
    executor(X)
    executor.detachFromDevice()
    executor.optimizer.param_groups[0]["lr"] = 0.5
    executor.setOptimizer(executor.optimizer)
    with pytest.raises(Error, match="overwritten"):
        executor(X)


def test_a_rate_sent_together_with_loaded_state_is_lost():
    executor = trainer()
    executor(X)
    executor.optimizer.load_state_dict(executor.optimizer.state_dict())
    executor.optimizer.param_groups[0]["lr"] = 0.5
    executor.setOptimizer(executor.optimizer)
    with pytest.raises(Error, match="overwritten"):
        executor(X)


def test_a_setting_that_was_left_out_cannot_change():
    executor = trainer()
    executor.optimizer.param_groups[0]["eps"] = 0.5
    with pytest.raises(Error, match="compiled in"):
        executor.setOptimizer(executor.optimizer)


def test_state_of_another_type_is_caught():
    executor = trainer()
    executor(X)
    state = executor.optimizer.state_dict()
    executor.optimizer.load_state_dict({**state, "ipu_state": {k: v.half() for k, v in state["ipu_state"].items()}})
    with pytest.raises(Error, match="raw bytes"):
        executor.setOptimizer(executor.optimizer)


def test_stale_host_weights_cannot_be_read():
    toy = Toy()
    before, executor = toy.a.weight.detach().clone(), trainer(toy)
    executor(X)
    with pytest.raises(Error, match="stale"):
        toy.a.weight.sum()
    executor.copyWeightsToHost()
    assert not torch.equal(toy.a.weight, before)


def test_changed_host_weights_must_be_sent():
    toy = Toy()
    executor = poptorch.inferenceModel(toy)
    executor(X)
    nn.init.zeros_(toy.a.weight)
    with pytest.raises(Error, match="never sent"):
        executor(X)
    executor.copyWeightsToDevice()
    assert executor(X) == 0


def test_a_model_is_wrapped_once_and_only_a_compiled_executor_unwraps_it():
    toy = Toy()
    executor = trainer(toy)
    executor.destroy()
    with pytest.raises(Error, match="already wrapped"):
        trainer(toy)
    executor(X)
    executor.destroy()
    assert trainer(toy)(X).isfinite()


def test_each_executor_holds_its_own_ipus():
    poptorch.machine.reset(1)
    first, second = trainer(), poptorch.inferenceModel(Toy())
    first(X)
    with pytest.raises(Error, match="Already attached"):
        first.attachToDevice()
    with pytest.raises(Error, match="Failed to acquire"):
        second(X)
    first.detachFromDevice()
    with pytest.raises(Error, match="Not attached"):
        first.detachFromDevice()
    assert second(X).isfinite()


def test_float_buffers_persist_and_integer_ones_forget():
    executor = poptorch.inferenceModel(Toy(lambda toy, x: 10 * toy.cache.add_(x)[:, 0] + toy.count.add_(1)))
    assert [executor(X)[0].item() for _ in range(2)] == [11, 21]


@pytest.mark.parametrize(("settings", "message"), [({"replicas": 2}, "broadcast"), ({"iterations": 2}, "one cache")])
def test_a_cache_is_not_shared(settings, message):
    with pytest.raises(Error, match=message):
        poptorch.inferenceModel(Toy(lambda toy, x: toy.cache.add_(x)), options(**settings))(X)


def test_only_named_buffers_can_be_sent():
    executor = poptorch.inferenceModel(Toy())
    executor(X)
    with pytest.raises(Error, match="updatableNamedBuffers"):
        executor.copyNamedBuffersToDevice()


def test_an_offline_target_only_compiles():
    executor = poptorch.inferenceModel(Toy(), options().useOfflineIpuTarget(2))
    executor.compile(X)
    with pytest.raises(Error, match="can't run"):
        executor(X)
    with pytest.raises(Error, match="exclude each other"):
        poptorch.inferenceModel(Toy(), options().useOfflineIpuTarget(2).useIpuModel(True)).compile(X)


def test_an_offline_executable_for_three_ipus_is_not_the_hardwares(tmp_path):
    hits = []
    for offline in (True, False, False):
        given = options(strategy=poptorch.ShardedExecution()).autoRoundNumIPUs(True)
        given.enableExecutableCaching(str(tmp_path))
        executor = poptorch.inferenceModel(
            Toy(through_three, (0, 1, 2)), given.useOfflineIpuTarget(2) if offline else given
        )
        executor.compile(X)
        hits.append(executor.cache_hit)
    assert hits == [False, False, True]


def test_float16_overflows():
    toy = Toy(lambda toy, x: toy.a(x)).half()
    nn.init.constant_(toy.a.weight, 200)
    assert poptorch.inferenceModel(toy)(100 * X.half()).isinf().all()
