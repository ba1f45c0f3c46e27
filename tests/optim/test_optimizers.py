"""The optimizers against optax, and what they ask of a device."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ipu_t5 import LAMB, SGD, Adafactor, AdamW
from ipu_t5.core import gpu_paths
from ipu_t5.optim import multi_tensor

# Factored both ways round, too thin to factor, a vector, and weights below epsilon2.
SHAPES = {"wide": (130, 200), "tall": (300, 128), "thin": (32, 200), "vector": (50,), "small": (140, 140)}
# Each has a twin of another size to be stacked with. Other models than T5 have the last two.
SHAPES.update({f"twin of {key}": shape for key, shape in SHAPES.items()}, scalar=(), kernel=(4, 3, 5))

T5_SMALL = [(32128, 512), *[(512, 512)] * 72, *[(2048, 512), (512, 2048)] * 12, *[(512,)] * 32, (32, 8), (32, 8)]


@pytest.fixture(params=["alone", "stacked"])
def chunks(request, monkeypatch):
    """Runs a test with each tensor alone, and with tensors stacked as on a GPU."""
    monkeypatch.setattr(multi_tensor, "_CPU_CHUNK_ELEMENTS", 1 if request.param == "alone" else 2**25)


@pytest.mark.parametrize(
    ("ours", "name", "theirs"),
    [
        (Adafactor(), "adafactor", {}),
        (Adafactor(beta1=0.9), "adafactor", {"momentum": 0.9}),
        (
            Adafactor(factored=False, clipping_threshold=None),
            "adafactor",
            {"factored": False, "clipping_threshold": None},
        ),
        (Adafactor(multiply_by_parameter_scale=False), "adafactor", {"multiply_by_parameter_scale": False}),
        (AdamW(weight_decay=0.1), "adamw", {"weight_decay": 0.1}),
        (LAMB(weight_decay=0.1), "lamb", {"weight_decay": 0.1, "eps": 1e-8}),
        (SGD(momentum=0.9), "sgd", {"momentum": 0.9}),
    ],
)
def test_updates_match_optax(ours, name, theirs, chunks):
    import optax

    generator = np.random.default_rng(0)
    start = {key: np.array(generator.normal(size=shape), np.float32) for key, shape in SHAPES.items()}
    start["small"] *= 1e-5
    start["twin of wide"] *= 5
    parameters = {key: torch.tensor(value) for key, value in start.items()}
    optimizer, reference = ours.build(parameters.values()), getattr(optax, name)(0.01, **theirs)
    optimizer.param_groups[0]["lr"] = 0.01
    expected, state = start, reference.init(start)

    for size in (1, 1e-3, 30, 1, 0, 1e-2):  # The jump to 30 makes the clipping act.
        gradients = {key: np.array(size * generator.normal(size=shape), np.float32) for key, shape in SHAPES.items()}
        gradients["tall"][::2] = 0  # As in an embedding table.
        for key in ("twin of tall", "twin of thin"):  # So that only some of a stack are clipped.
            gradients[key] = generator.normal(size=SHAPES[key]).astype(np.float32)
        for key, parameter in parameters.items():
            parameter.grad = torch.tensor(gradients[key])
        optimizer.step()
        updates, state = reference.update(gradients, state, expected)
        expected = optax.apply_updates(expected, updates)

    for key, parameter in parameters.items():
        moved = np.asarray(expected[key]) - start[key]
        np.testing.assert_allclose(parameter.numpy() - start[key], moved, atol=2e-4 * np.abs(moved).max())


@pytest.mark.parametrize(("ours", "name"), [(AdamW, "adamw"), (LAMB, "lamb")])
def test_clipping_and_spared_parameters_match_optax(ours, name):
    import optax

    generator = np.random.default_rng(0)
    start = {key: generator.normal(size=5).astype(np.float32) for key in ("a.norm.weight", "a.my_norm.weight")}
    parameters = {key: torch.tensor(value) for key, value in start.items()}
    settings = ours(weight_decay=0.5, max_grad_norm=1.0, no_decay=["norm.weight"])
    optimizer = settings.build(settings.groups(parameters))
    decayed = {"a.norm.weight": False, "a.my_norm.weight": True}
    update = getattr(optax, name)(settings.default_learning_rate, eps=1e-8, weight_decay=0.5, mask=decayed)
    reference = optax.chain(optax.clip_by_global_norm(1.0), update)
    expected, state = start, reference.init(start)

    for size in (0.1, 30, 1):
        gradients = {key: (size * generator.normal(size=5)).astype(np.float32) for key in start}
        for key, parameter in parameters.items():
            parameter.grad = torch.tensor(gradients[key])
        optimizer.step()
        updates, state = reference.update(gradients, state, expected)
        expected = optax.apply_updates(expected, updates)

    for key, parameter in parameters.items():
        np.testing.assert_allclose(parameter.numpy(), expected[key], atol=1e-6)


def train(settings, weights, gradients, shards=None):
    """Makes a step for each list of `gradients`, and returns the weights' slots."""
    groups = settings.groups({str(index): weight for index, weight in enumerate(weights)})
    optimizer = settings.build_for_shards(groups, shards) if shards else settings.build(groups)
    for step in gradients:
        for weight, gradient in zip(weights, step):
            weight.grad = None if gradient is None else gradient.clone()
        optimizer.step()
    return [optimizer.state[weight] for weight in weights]


def random_tensors(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def test_adafactors_weight_decay_is_scaled_like_its_update(chunks):
    weights = [torch.full((3,), 2.0), torch.full((3,), 10.0)]
    train(Adafactor(weight_decay=5.0), weights, [[torch.zeros(3)] * 2])
    expected = [size * (1 - 5.0 * Adafactor.default_learning_rate * size) for size in (2, 10)]
    assert [weight[0].item() for weight in weights] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "slots"),
    [
        (Adafactor(min_dim_size_to_factor=2), {"step": (), "vr": (4,), "vc": (3,)}),
        (Adafactor(beta1=0.5), {"step": (), "v": (4, 3), "m": (4, 3)}),
        (LAMB(), {"step": (), "m": (4, 3), "v": (4, 3)}),
        (SGD(momentum=0.5), {"velocity": (4, 3)}),
    ],
)
def test_a_tensor_that_missed_a_step_is_updated_as_if_alone(settings, slots):
    weights, (alone, _) = (random_tensors([(4, 3)] * 2, seed=0) for _ in range(2))
    first, second = random_tensors([(4, 3)] * 2, seed=1)
    found, _ = train(settings, weights, [[None, first], [second, second]])
    (expected,) = train(settings, [alone], [[second]])
    torch.testing.assert_close((weights[0], found), (alone, expected))
    assert {name: tensor.shape for name, tensor in found.items()} == slots
    assert all(tensor._base is None for tensor in found.values())  # safetensors refuses tensors that share memory.


@pytest.mark.parametrize("settings", [Adafactor(beta1=0.5, min_dim_size_to_factor=3, weight_decay=2.0), LAMB()])
def test_shards_make_the_update_of_whole_tensors(settings):
    """Each thread is a shard. The third has no rows of the tensors with four."""
    shapes, barrier, partial_sums = [(4, 3), (7, 5), (4, 3), (4,), (7, 2)], threading.Barrier(3, timeout=60), {}
    whole, gradients = random_tensors(shapes, 0), [random_tensors(shapes, seed) for seed in (1, 2, 3)]

    def rows(tensors, rank):
        sizes = [-(-len(tensor) // 3) for tensor in tensors]
        return [tensor[rank * size : (rank + 1) * size].clone() for tensor, size in zip(tensors, sizes)]

    def shard(rank):
        def all_reduce(tensor):
            partial_sums[rank] = tensor.clone()
            barrier.wait()
            tensor.copy_(sum(partial_sums.values()))
            barrier.wait()

        weights = rows(whole, rank)
        shards = multi_tensor.ShardingInfo(3, dict(zip(weights, map(torch.Size, shapes))), all_reduce)
        train(settings, weights, [rows(step, rank) for step in gradients], shards)
        return weights

    with ThreadPoolExecutor(3) as pool:
        found = [torch.cat(parts) for parts in zip(*pool.map(shard, range(3)))]
    train(settings, whole, gradients)
    torch.testing.assert_close(found, whole, atol=1e-6, rtol=0)


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("settings", [Adafactor(min_dim_size_to_factor=3), AdamW(), LAMB(), SGD(momentum=0.5)])
def test_the_default_dtype_changes_nothing(settings, default):
    found, expected, gradients = (random_tensors([(4, 3), (4, 3), (5,)], seed) for seed in (0, 0, 1))
    expected_slots = train(settings, expected, [gradients] * 2)
    torch.set_default_dtype(default)
    try:
        found_slots = train(settings, found, [gradients] * 2)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close((found, found_slots), (expected, expected_slots), atol=0, rtol=0)


class DeviceOperations(TorchDispatchMode):
    """Lists the operations that would be kernels on a GPU. The meta device stands for one, and can't be read from."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        lists = [argument for argument in arguments if isinstance(argument, (list, tuple))]
        name = operation.__name__
        if name.startswith("_foreach"):  # CUDA's fast path has these conditions.
            assert not any(map(torch.is_tensor, arguments))
            assert all(len({(x.shape, x.stride(), x.dtype) for x in position}) == 1 for position in zip(*lists))
        on_device = any(torch.is_tensor(x) and x.is_meta for x in itertools.chain(arguments, *lists))
        if on_device and not name.startswith(("unbind", "unsqueeze", "select")):  # Those are views.
            self.names.append(name)
            if name.startswith("_foreach"):  # They are in place, and torch 2.0 lacks them on this device.
                return None
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("settings", [Adafactor(), LAMB(weight_decay=0.1), SGD(momentum=0.9)])
def test_a_gpu_gets_a_few_operations_for_each_shape_and_is_never_waited_for(settings, monkeypatch):
    monkeypatch.setattr("ipu_t5.optim.foreach._foreach_works", lambda _: True)  # This device has no values to try.
    weights = [torch.empty(shape, device="meta") for shape in T5_SMALL]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    optimizer = settings.build(weights)
    with gpu_paths.overridden("meta"), DeviceOperations():
        optimizer.step()  # Makes the slots.
    with gpu_paths.overridden("meta"), DeviceOperations() as operations:
        optimizer.step()
    assert 0 < len(operations.names) <= 40 * len(set(T5_SMALL))


def test_a_subclass_with_its_own_constructor_can_clip():
    class Clipped(AdamW):
        def __init__(self):
            super().__init__(max_grad_norm=0.1)

    unclipped, limit = Clipped().split_clipping()
    assert (type(unclipped), unclipped.max_grad_norm, limit) == (Clipped, None, 0.1)
