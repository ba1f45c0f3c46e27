"""A run neither feels nor disturbs the rest of its process: other runs, and the global random generators."""

import contextlib
import dataclasses
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ipu_t5
from ipu_t5.core.global_generators import seeded_globally
from ipu_t5.core.tensorflow import building_dataset, seqio, tf
from ipu_t5.models.t5 import T5
from tests import tiny

SETTINGS = {
    "plain": {},
    "lora": {"lora": ipu_t5.LoRA(dropout=0.2), "estimator": ipu_t5.TorchEstimator("cpu", "float32", recompute=True)},
    "rows": {"estimator": ipu_t5.TorchEstimator("cpu", "float32", layout="rows")},
    "ipu": {"estimator": ipu_t5.IPUEstimator(target="rehearsal")},
}


def draw():
    return random.random(), np.random.rand(), torch.rand(()).item()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextlib.contextmanager
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def before_each_module(action):
    return torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: action(module))


def losses_and_samples(model, task):
    losses = [record["loss"] for record in model.train(task, 3)]
    return losses, model.predict(["red cat"], temperature=1.0, max_length=4, return_scores=True)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_run_and_whoever_draws_in_the_middle_of_it_each_get_their_own_numbers(make_model, task, settings):
    expected = losses_and_samples(make_model("alone", **settings), task)
    seed_all(1)
    drawn = []
    # Another thread could draw at any moment. This draws at every layer, those that are recomputed included.
    with before_each_module(lambda _: drawn.append(draw())):
        assert losses_and_samples(make_model(**settings), task) == expected
    drawn.append(draw())
    seed_all(1)
    assert len(drawn) > 100 and drawn == [draw() for _ in drawn]


def test_runs_on_threads_reach_what_each_would_alone(make_model, task):
    def run(name, folder):
        return losses_and_samples(make_model(folder + name, **SETTINGS[name]), task)

    names = ["plain", "lora", "rows"]
    expected = [run(name, "alone") for name in names]
    with switching_often(), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, names, ["together"] * 3)) == expected


def test_training_leaves_alone_the_weights_that_another_thread_predicts_with(make_model, task, without_native_kernels):
    model, modules = make_model(), []
    with before_each_module(modules.append), ThreadPoolExecutor(1) as pool:
        pool.submit(model.score, ["red cat"], ["red"]).result()
    weights = modules[0].network.shared.weight
    before = weights.detach().clone()
    model.train(task, 1)
    assert torch.equal(weights, before)


def test_initial_weights_are_those_that_torchs_own_initializers_draw():
    network = T5.random(dataclasses.replace(tiny.T5_1_0, num_layers=1), seed=3)
    torch.manual_seed(3)
    for name, weight in network.named_parameters():
        expected, d_in = torch.ones_like(weight), weight.shape[-1]
        if "relative_attention_bias" in name:
            torch.nn.init.xavier_uniform_(expected)
        elif "DenseReluDense" in name:
            torch.nn.init.trunc_normal_(expected, std=d_in**-0.5, a=-2 * d_in**-0.5, b=2 * d_in**-0.5)
        elif "layer_norm" not in name:
            std = 1.0 if name == "shared.weight" else (d_in * (tiny.T5_1_0.d_kv if ".q." in name else 1)) ** -0.5
            torch.nn.init.normal_(expected, std=std)
        assert torch.equal(weight, expected), name


def test_threads_take_turns_with_the_global_generators_and_leave_them_as_they_were():
    def numbers(seed):
        with seeded_globally(seed):
            return [draw() for _ in range(200)]

    expected = []
    for seed in range(4):
        seed_all(seed)
        expected.append([draw() for _ in range(200)])
    seed_all(0)
    with switching_often(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(numbers, range(4))) == expected
    assert draw() == expected[0][0]


def test_a_dataset_is_built_the_same_whatever_tensorflows_seed_and_other_threads_do():
    def numbers(seed, context=building_dataset):
        with context(), seqio.map_seed_manager(seed):
            dataset = tf.data.Dataset.range(20).shuffle(20, seed=seed)
            for _ in range(2):
                dataset = seqio.map_over_dataset(lambda x, seed: x + seed[0] % 1000, num_seeds=1)(dataset)
        return list(dataset.as_numpy_iterator())

    expected = [numbers(seed, contextlib.nullcontext) for seed in range(3)]
    tf.random.set_seed(0)
    try:
        assert numbers(0, contextlib.nullcontext) != expected[0]
        with switching_often(), ThreadPoolExecutor(3) as pool:
            assert list(pool.map(numbers, range(3))) == expected
    finally:
        tf.random.set_seed(None)
