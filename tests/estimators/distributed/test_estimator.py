"""Dividing a step, refusing layouts, and stopping when a process fails. These run on an IPU host's torch too."""

import os
import signal
import time

import numpy as np
import pytest
import torch

import ipu_t5
from ipu_t5.core import versions
from ipu_t5.core.batch import Batch, Example
from ipu_t5.core.lengths import BatchShape
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Prompt
from ipu_t5.decoding.trie import Trie
from ipu_t5.estimators.distributed.parallel_dims import ParallelConfig
from ipu_t5.estimators.distributed.process_group import ProcessLostError
from ipu_t5.models.t5 import T5
from ipu_t5.training.objective import T5Workload
from tests import tiny
from tests.estimators.distributed.cases import Case
from tests.estimators.distributed.launch import launch, needs_new_torch, results
from tests.estimators.ipu import runs

REPLICAS = Case({"replicas": 3})


def refusal(job):
    with pytest.raises(Exception) as caught:
        job()
    return f"{caught.type.__name__}: {caught.value}"


def labels_and_embeddings(predictor):
    prompts = [Prompt(tiny.example(length, 1).inputs) for length in (3, 9, 5, 7)]
    return np.hstack([predictor.score_labels(prompts, Trie([[5, 6, 1], [7, 1]])), predictor.embed(prompts)]).tolist()


def streamed(predictor):
    options = SearchConfig(max_length=4, no_repeat_ngram_size=1)
    return list(predictor.stream(Prompt(tiny.example(4, 1).inputs), options))[-1]


def healthy(folder):
    estimator, rank = ipu_t5.DistributedEstimator(device="cpu"), int(os.environ["RANK"])
    process_group, predictor = estimator.process_group(), estimator.predictor(runs.network(), runs.LENGTHS)
    uneven = ipu_t5.DistributedEstimator(replicas=3 if rank else None)
    return {
        "refusals": [
            refusal(lambda: ipu_t5.DistributedEstimator(replicas=2, shards=1)),
            refusal(lambda: uneven.plan(runs.workload(runs.network()), runs.ADAMW)),
            refusal(lambda: predictor.score([tiny.example(3, 3, seed=rank)])),
            refusal(lambda: predictor.score([Example(np.ones(2, int), np.ones(1 + rank, int))])),
            refusal(lambda: process_group.on_rank_zero((folder / "nowhere" / "file").touch)),
            refusal(lambda: process_group.on_every_rank(lambda: 1 / (rank - 2))),
        ],
        "run": REPLICAS.distributed(),
        "labels and embeddings": labels_and_embeddings(predictor),
        "streamed": streamed(predictor),
    }


def failing(failure, timeout=600):
    def rate(step, _):
        if step == 2 and os.environ["RANK"] == "1":
            failure()
        return 0.01

    ipu_t5.DistributedEstimator().process_group().gather(None)  # So that a short timeout needn't cover a slow start.
    estimator = ipu_t5.DistributedEstimator(device="cpu", timeout=timeout)
    with pytest.raises(ProcessLostError) as caught:
        runs.train(estimator, runs.network(), range(4), schedule=rate)
    print(caught.value, flush=True)
    os._exit(3)


def one_is_killed(folder):
    failing(lambda: os.kill(os.getpid(), signal.SIGKILL))


def one_raises(folder):
    failing(lambda: 1 / 0)


def one_hangs(folder):
    def until_the_other_gives_up():
        while "is stopping" not in (folder / "one_hangs-0.log").read_text():
            time.sleep(0.1)
        os._exit(4)

    failing(until_the_other_gives_up, timeout=3)


@pytest.mark.slow
@pytest.mark.host
def test_processes_train_refuse_and_stop_together(tmp_path):
    """One test, so that the processes are launched once."""
    jobs = [(healthy, 3), (one_is_killed, 3), (one_raises, 2), (one_hangs, 2)]
    ranks, killed, raised, hung = launch(tmp_path, *jobs, imports=["torch._dynamo"])
    for found in results(ranks):
        torch.testing.assert_close(found["run"], REPLICAS.alone(), rtol=2e-4, atol=2e-6)
        alone = labels_and_embeddings(runs.cpu().predictor(runs.network(), runs.LENGTHS))
        np.testing.assert_allclose(found["labels and embeddings"], alone, atol=1e-5)
        assert found["streamed"] == streamed(runs.cpu().predictor(runs.network(), runs.LENGTHS))
        causes = ["the world size is 3", "on the layout", "on the inputs", "on the targets", "FileNotFound", "ZeroDiv"]
        assert all(cause in message for cause, message in zip(causes, found["refusals"])), found["refusals"]
    assert [[rank.status for rank in job] for job in (killed, raised, hung)] == [[3, -9, 3], [3, 1], [3, 4]]
    for survivor in (killed[0], killed[2], raised[0], hung[0]):
        assert "another process has died or has been silent" in survivor.output


def test_rows_are_dealt_out_by_their_tokens():
    batch = Batch([[tiny.example(length, 1)] for length in (2, 9, 2, 3, 1)], "calm")
    assert [(share.num_tokens, share.attribute) for share in batch.shares(2)] == [(12, "calm"), (10, "calm")]
    assert [len(share.rows) for share in batch.shares(2, equal_rows=True)] == [2, 3]
    assert [len(share.rows) for share in batch.shares(6)] == [1, 1, 1, 1, 1, 0]
    assert sorted(id(row) for share in batch.shares(3) for row in share.rows) == sorted(map(id, batch.rows))


def dims(processes, free_bytes=10**9, replicas=None, shards=None, stages=None, layers=None):
    config = ParallelConfig.of(replicas, shards, stages, layers)
    config.check(processes)
    return config.resolve(processes, runs.workload(runs.network()), runs.ADAMW, free_bytes)


@needs_new_torch
def test_a_model_is_sharded_only_if_it_does_not_fit():
    needed = 20 * len(runs.weights(runs.network()))  # Weights, two sets of gradients and two moments.
    assert (dims(4, needed)[:2], dims(4, needed - 1)[:2]) == ((4, 1), (1, 4))
    assert (dims(8, shards=2)[:2], dims(8, replicas=2)[:2], dims(8, stages=2)[:2]) == ((4, 2), (2, 4), (4, 1))


@needs_new_torch
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_pipeline_balances_arithmetic_as_far_as_its_devices_memory_allows(is_tied):
    with torch.device("meta"):
        network = T5(ipu_t5.Architecture(d_model=1024, d_ff=4096, num_layers=12, tie_word_embeddings=is_tied))
    workload = T5Workload(network, ipu_t5.Objective(), BatchShape(8, {"inputs": 512, "targets": 32}, False))
    profile, table = workload.profile(), network.shared.weight.numel()

    def costs(layers):
        """The most arithmetic and the most bytes in a stage, if the first of two has so many layers."""
        first, last = profile.layers[:layers], profile.layers[layers:]
        work = [sum(part.multiplications for part in parts) for parts in (first, [*last, profile.head])]
        return max(work), 20 * (table + max(sum(part.parameters for part in parts) for parts in (first, last)))

    def chosen(free_bytes):
        first, _ = ParallelConfig.of(None, None, 2, None).resolve(2, workload, runs.ADAMW, free_bytes).pipeline
        return costs(len(first.parts) - 1)

    cuts = [costs(layers) for layers in range(25)]
    fastest, smallest = min(cuts), min(cuts, key=lambda cut: cut[1])
    between = min(cut for cut in cuts if cut[1] < fastest[1])
    assert len({fastest, between, smallest}) == 3
    assert [chosen(free) for free in (40 * 10**9, fastest[1] - 1, 10**6)] == [fastest, between, smallest]


@needs_new_torch
@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"stages": 6}, "more than the model's 4 layers"),
        ({"stages": 4}, "a multiple of 4 processes, but the world size is 6"),
        ({"replicas": 1, "shards": 3}, "needs 3 processes"),
        ({"layers": [1, 1]}, "doesn't add up"),
        ({"layers": [2, 0, 2]}, r"layers_per_stage\[1\] must be a positive"),
        ({"layers": [2, 2], "stages": 3}, "a number for each stage"),
    ],
)
def test_an_impossible_layout_is_refused(layout, message):
    with pytest.raises(ipu_t5.UserError, match=message):
        dims(6, **layout)


@pytest.mark.parametrize("layout", [{"shards": 2}, {"stages": 2}, {"free_bytes": 1}])
def test_an_old_torch_says_what_it_lacks(monkeypatch, layout):
    monkeypatch.setattr(versions, "_TORCH", (2, 0))
    with pytest.raises(ipu_t5.UserError, match=r"torch 2\.\d+ or later.*use replicas"):
        dims(2, **layout)


def test_without_torchrun_it_is_one_process():
    assert runs.losses(runs.train(ipu_t5.DistributedEstimator(), runs.network(), range(2))[0]) == runs.losses(
        runs.train(ipu_t5.TorchEstimator(), runs.network(), range(2))[0]
    )
    with pytest.raises(ipu_t5.UserError, match="torchrun --nproc_per_node 2"):
        ipu_t5.DistributedEstimator(replicas=2)


def test_torchrun_spreads_a_gin_file_that_was_written_for_one_process(monkeypatch, tmp_path):
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    ipu_t5.parse_gin(bindings=["TorchEstimator.precision = 'float32'", "DistributedEstimator.timeout = 5"])
    model = ipu_t5.Model(tmp_path, batch_size=("sequences_per_replica", 3))
    assert model.estimator == ipu_t5.DistributedEstimator(precision="float32", timeout=5) and model.batch_size == 6
