"""Training through the stand-in and the rehearsal, against the CPU estimator."""

import contextlib
import dataclasses
import shutil
import tempfile

import numpy as np
import pytest
import torch

import ipu_t5
from ipu_t5.core.batch import Batch, Example
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from tests import tiny
from tests.estimators.ipu import runs
from tests.estimators.ipu.runs import cpu, ipu, losses, network, train, weights

pytestmark = pytest.mark.usefixtures("poptorch")


def assert_trains_as_the_cpu(estimator, architecture=tiny.T5_1_0, steps=3, **options):
    ours, theirs, stride = network(architecture), network(architecture), estimator.config.device_iterations
    records, _ = train(estimator, ours, range(steps), **options)
    # The rate holds for a whole call.
    expected, _ = train(cpu(), theirs, range(steps), schedule=lambda n, _: 0.01 / (n - n % stride + 1), **options)
    assert losses(records) == pytest.approx(losses(expected), rel=1e-5)
    assert [record["learning_rate"] for record in records] == [record["learning_rate"] for record in expected]
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=2e-5)
    assert (weights(ours) - weights(network(architecture))).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("architecture", "config", "route"),
    [
        (tiny.T5_1_0, {}, [0]),
        (tiny.T5_1_0, {"layers_per_ipu": [1, 1, 1, 1]}, [0, 1, 2, 3, 0]),
        (tiny.T5_1_0, {"layers_per_ipu": [0, 3, 1], "replication_factor": 2}, [0, 1, 2, 0]),
        (tiny.T5_1_1, {"layers_per_ipu": [3, 1], "device_iterations": 3}, [0, 1, 0]),
        (tiny.T5_1_1, {"layers_per_ipu": [2, 2], "serialized_projection_splits_per_ipu": [0, 2]}, [0, 1]),
        (tiny.T5_1_0, {"replication_factor": 4, "device_iterations": 2}, [0]),
    ],
)
def test_steps_match_the_cpu(poptorch, architecture, config, route):
    assert_trains_as_the_cpu(ipu(**config), architecture)
    assert poptorch.machine.compiled[0].route == route
    assert not poptorch.machine.held


@pytest.mark.parametrize(
    "optimizer", [ipu_t5.LAMB(eps=1e-4, weight_decay=0.1, max_weight_norm=20), ipu_t5.SGD(), ipu_t5.SGD(0.9, 0.1)]
)
def test_other_optimizers_match_the_cpu(optimizer):
    assert_trains_as_the_cpu(ipu(), optimizer=optimizer)


@pytest.mark.parametrize("kind", [ipu_t5.LAMB, ipu_t5.SGD])
def test_clipping_that_popart_cannot_do_is_refused_before_compiling(poptorch, kind):
    with pytest.raises(
        ipu_t5.UserError, match=f"can't clip gradients for {kind.__name__}.*max_grad_norm=None or AdamW"
    ):
        train(ipu(), network(), range(1), optimizer=kind(max_grad_norm=1.0))
    assert not poptorch.machine.compiled


def test_a_norm_whose_square_overflows_float16_is_clipped_and_not_zeroed():
    updates = []
    for estimator in (cpu(), ipu("float16")):
        model = network(tiny.T5_1_1)
        model.lm_head.weight.detach().mul_(200)
        before, workload = weights(model), runs.workload(model)
        batch = runs.batch(0)
        loss = workload.module(**workload.fixed_rows(batch)) / batch.loss_tokens
        assert torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))]).norm() > 256
        train(estimator, model, range(1), optimizer=ipu_t5.AdamW(eps=1e-3, max_grad_norm=1.0))
        updates.append((weights(model) - before)[: -model.lm_head.weight.numel()])  # float16 rounds the head's away.
    assert (updates[1] - updates[0]).norm() < 0.2 * updates[0].norm()


def test_state_carries_over_when_clipping_is_turned_on(said):
    _, state = train(ipu("float16"), network(), range(1))
    _, after = train(ipu("float16"), network(), range(1, 2), ipu_t5.AdamW(max_grad_norm=1.0), saved=state)
    assert {float(tensor) for name, tensor in after.tensors.items() if name.startswith("Step")} == {2}
    assert "fresh state" not in said()


def test_weights_beyond_a_protobufs_limit_compile_through_a_file_that_is_then_removed(poptorch, monkeypatch, tmp_path):
    monkeypatch.setattr(poptorch.machine, "protobuf_bytes", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    estimator, model = ipu(), network()
    estimator.compile_all(runs.workload(model), runs.ADAMW, model, runs.LENGTHS, SearchConfig(max_length=2))
    files = {executor.options.popart["saveInitializersToFile"] for executor in poptorch.machine.compiled}
    assert len(files) == 4 and all(file.startswith(str(tmp_path)) for file in files)
    assert not list(tmp_path.glob("ipu_t5-*"))

    nearly_full = shutil.disk_usage(tmp_path)._replace(free=2 * 4 * len(weights(model)))  # AdamW needs three copies.
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(ipu_t5.UserError, match="set TMPDIR"):
        train(estimator, model, range(1))


def test_a_weight_that_is_stored_transposed_reaches_the_device_in_order():
    plain, transposed = network(), network()
    weight = transposed.encoder.blocks[0].feed_forward.wo.weight
    weight.data = weight.data.t().contiguous().t()
    assert losses(train(ipu(), transposed, range(1))[0]) == losses(train(ipu(), plain, range(1))[0])


def test_ways_to_save_memory_reach_the_device_and_change_no_result(poptorch):
    switches = ("recompute_checkpoint_every_layer", "optimizer_state_offchip", "replicated_tensor_sharding")
    config = {"layers_per_ipu": [2, 2], "replication_factor": 2, "matmul_proportion": [0.1, 0.3]}
    assert_trains_as_the_cpu(ipu(**config, embedding_serialization_factor=4, **dict.fromkeys(switches, True)), steps=1)
    (executor,) = poptorch.machine.compiled
    location = executor.options.optimizer_location
    assert (location.on_chip, location.sharded) == (False, True)
    assert (executor.trace.serialized, executor.trace.checkpoints) == ([4], 2)
    assert executor.options.proportions == {"IPU0": 0.1, "IPU1": 0.3}
    assert executor.trace.users["module.network.shared.weight"] == {0}
    assert executor.options.partials == torch.float32 and executor.options.progress_bar


def test_a_run_ends_exactly_with_a_shorter_last_call(poptorch, said):
    assert_trains_as_the_cpu(ipu(device_iterations=2), steps=5)
    assert [(executor.options.iterations, executor.calls) for executor in poptorch.machine.compiled] == [(2, 2), (1, 1)]
    assert "multiple of device_iterations" in said()


def test_the_rehearsal_runs_the_plan_without_poptorch(no_poptorch):
    config = {"layers_per_ipu": [2, 2], "replication_factor": 2, "device_iterations": 2}
    estimator = ipu(target="rehearsal", projection_serialization_factor=2, **config)
    assert_trains_as_the_cpu(estimator)
    assert "not an IPU" in estimator.describe()


@pytest.mark.parametrize("settings", [{}, {"precision": "float16"}, {"target": "rehearsal"}])
def test_resuming_is_exact_even_with_dropout(settings):
    whole, halves = network(dropout_rate=0.2), network(dropout_rate=0.2)
    expected, _ = train(ipu(**settings), whole, range(3))
    first, state = train(ipu(**settings), halves, range(2))
    second, _ = train(ipu(**{**settings, "precision": "auto"}), halves, range(2, 3), saved=state)
    assert losses(first + second) == losses(expected)
    assert torch.equal(weights(halves), weights(whole))


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (ipu(), {"optimizer": ipu_t5.LAMB()}, "can't carry over to LAMB on an IPU"),
        (ipu("float16"), {}, "can't carry over to AdamW on an IPU in float16"),
        (ipu(), {"variable_filter": "decoder"}, "doesn't match this program's"),
    ],
)
def test_state_that_cannot_carry_is_dropped_aloud(said, estimator, options, message):
    _, state = train(ipu(), network(), range(1))
    _, after = train(estimator, network(), range(1, 2), saved=state, **options)
    assert message in said()
    assert {float(tensor) for name, tensor in after.tensors.items() if name.startswith("Step")} == {1}


def test_training_and_inference_hand_over_the_ipus(poptorch):
    poptorch.machine.reset(2)
    outcomes, example = [], tiny.example(5, 4)
    for estimator in (ipu(layers_per_ipu=[2, 2]), cpu()):
        model, scores = network(), []
        with contextlib.closing(estimator.trainer(runs.workload(model), runs.ADAMW, 0, None)) as trainer:
            predictor = estimator.predictor(model, runs.LENGTHS)
            for step in range(3):
                trainer.run(step, [runs.batch(step)], [0.01 / (step + 1)])
                scores += predictor.score([example])
        outcomes.append(scores)
    assert outcomes[0] == pytest.approx(outcomes[1], rel=1e-4) and len(set(outcomes[0])) == 3
    assert len(poptorch.machine.compiled) == 2


@dataclasses.dataclass(frozen=True)
class RoundTrip(ipu_t5.Objective):
    """Adds a row for each: from the model's own output, back to the input."""

    rows_per_row = 2

    def prepare(self, batch, predictor):
        sources = [row[0].inputs for row in batch.rows]
        found = predictor.generate([Prompt(source) for source in sources], SearchConfig(max_length=3))
        # Weighed by the score, so that decoding with stale weights would show in the loss.
        added = [
            [Example(np.array(best.tokens), source, np.full(len(source), -best.score))]
            for source, (best,) in zip(sources, found)
        ]
        return Batch([*batch.rows, *added])


@pytest.mark.parametrize(
    ("config", "rows"),
    [
        ({"replication_factor": 2}, "x 2 replicas = 12\n"),
        ({"layers_per_ipu": [2, 2], "gradient_accumulation_steps": 6}, "micro-batch 1 x accumulation 12 x"),
    ],
)
def test_an_objective_decodes_and_doubles_the_rows(poptorch, config, rows):
    poptorch.machine.reset(2)
    outcomes = []
    for estimator in (cpu(), ipu(**config)):
        model, objective, optimizer = network(), RoundTrip(), ipu_t5.SGD()
        workload, predictor = runs.workload(model, objective=objective), estimator.predictor(model, runs.LENGTHS)
        with contextlib.closing(estimator.trainer(workload, optimizer, 0, None)) as trainer:
            updates = [trainer.run(n, [objective.prepare(runs.batch(n), predictor)], [0.05])[0] for n in range(3)]
            trainer.state()
        outcomes.append(([update.loss for update in updates], weights(model)))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert rows in str(estimator.plan(workload, optimizer))
    assert len(poptorch.machine.compiled) == 3  # Training, the encoder and the decoder, once each.


def test_the_users_network_and_random_state_are_left_alone():
    model, random_state = network(dropout_rate=0.1), torch.get_rng_state()
    train(ipu(layers_per_ipu=[2, 2], recompute_checkpoint_every_layer=True), model, range(1))
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())
    assert model.lm_head.weight is model.shared.weight
    assert torch.equal(torch.get_rng_state(), random_state)
