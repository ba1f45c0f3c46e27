"""The IPU planner, and the splits and memory estimates that it takes from `estimators.planning`."""

import dataclasses

import gin
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu_t5
from ipu_t5 import AdamW, Architecture, IPUConfig, IPUEstimator, UserError
from ipu_t5.core.lengths import Lengths
from ipu_t5.estimators.planning.layer_splits import assign_stages, balanced_split
from ipu_t5.estimators.planning.plan import IPU_BYTES, TARGET_BYTES, MemoryEstimate
from ipu_t5.models.t5 import T5
from tests.estimators.ipu import runs

SIZES = {
    "small": Architecture(),
    "base": Architecture(d_model=768, d_ff=3072, num_heads=12, num_layers=12),
    "large": Architecture(d_model=1024, d_ff=4096, num_heads=16, num_layers=24),
    "flan": Architecture(
        d_ff=1024, num_heads=6, num_layers=8, feed_forward_proj="gated-gelu", tie_word_embeddings=False
    ),
}


def plan(size="small", batch_size=32, lengths=(512, 512), ipus=None, precision="auto", micro_batch_size=None, **config):
    estimator = IPUEstimator(IPUConfig(**config), ipus, precision, micro_batch_size=micro_batch_size)
    # The weights are never touched, and so take no memory.
    return estimator.plan(runs.workload(T5(SIZES[size]), batch_size, Lengths(*lengths)), AdamW())


def test_four_ipus_work_with_the_default_batch_size(no_poptorch):
    made = plan(layers_per_ipu=[3, 3, 3, 3])
    assert [stage.ipu for stage in made.stages] == [0, 1, 2, 3, 0]
    assert made.rows_per_step == 32 and made.accumulation >= 9 and made.fits
    header, first, *_ = (line.split() for line in str(made).splitlines())
    assert header == ["stage", "IPU", "layers", "parameters", "estimated", "memory"]
    assert first[:6] == ["0", "0", "embedding,", "encoder", "0-2", "25,890,048"]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [([1, -1, -1], [1, 5, 6]), ([-1] * 5, [2, 2, 2, 2, 4]), ([0, 12], [0, 12]), ([5], [12]), ([6, 0, 6, 0], [6, 6])],
)
def test_given_splits(layers, expected):
    assert plan(layers_per_ipu=layers, precision="float16").layers_per_ipu == expected


def test_the_chosen_split_beats_an_even_one():
    def busiest(made):
        return max(sum(p.multiplications for s in made.stages if s.ipu == ipu for p in s.parts) for ipu in range(4))

    chosen, even = plan(ipus_per_replica=4), plan(layers_per_ipu=[-1] * 4)
    assert busiest(chosen) < busiest(even) and max(chosen.memory) <= TARGET_BYTES


def test_an_untied_head_may_stay_on_the_last_ipu_unless_the_split_is_given():
    assert [stage.ipu for stage in plan("flan", ipus_per_replica=4).stages] == [0, 1, 2, 3]
    assert plan("flan", layers_per_ipu=[0, 6, 5, 5]).stages[-1].ipu == 0


def test_spare_ipus_become_replicas_and_bigger_models_take_more():
    short = {"lengths": (128, 32), "precision": "float16"}
    assert plan(batch_size=256, ipus=16, layers_per_ipu=[3] * 4, **short).replicas == 4
    widths = [plan(size, **short).ipus_per_replica for size in ("small", "base", "large")]
    assert widths == sorted(set(widths))


def test_each_saving_lowers_the_estimate():
    def memory(**settings):
        return sum(plan(layers_per_ipu=[3] * 4, replication_factor=2, micro_batch_size=1, **settings).memory)

    savings = ("optimizer_state_offchip", "recompute_checkpoint_every_layer", "replicated_tensor_sharding")
    assert max(memory(precision="float16"), *(memory(**{name: True}) for name in savings)) < memory()


@given(st.sampled_from(["small", "flan"]), st.integers(1, 300), st.sampled_from([2, 4, 8, 16]), st.integers(8, 512))
def test_whatever_is_left_open_can_be_planned(size, batch_size, ipus, length):
    made = plan(size, batch_size, (length, length), ipus)
    assert made.accumulation >= 2 * len(made.stages) - 1
    assert made.rows_per_step >= batch_size and made.ipus_per_replica * made.replicas <= ipus
    assert sum(made.layers_per_ipu) == 2 * SIZES[size].num_layers
    assert size == "flan" or made.stages[-1].ipu == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gradient_accumulation_steps": 8}, "needs 9 or more. Use gradient_accumulation_steps=16,"),
        ({"gradient_accumulation_steps": 9}, "gradient_accumulation_steps=16, or batch_size=27 or 36"),
        ({"gradient_accumulation_steps": 16, "micro_batch_size": 4}, "Use batch_size=64"),
        ({"layers_per_ipu": [3, 3, 3, 4]}, r"places 13 layers.*nearest split is \[3, 3, 3, 3\]"),
        ({"layers_per_ipu": [13, -1]}, "places 13 layers"),
        ({"projection_serialization_factor": 5}, "factor of 4 or 8"),
        ({"serialized_projection_splits_per_ipu": [0, 0, 0, 2]}, "tied to"),
        ({"serialized_embedding_splits_per_ipu": [2, 2, 0, 0]}, "embedding_serialization_factor=4"),
        ({"replication_factor": 3}, "replication_factor=2 or 4"),
        ({"replication_factor": 8, "ipus": 16}, "ipus is 16. Use replication_factor=4"),
        ({"replication_factor": 32}, "at most 64. Use replication_factor=16"),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(settings, message):
    with pytest.raises(UserError, match=message):
        plan(**{"layers_per_ipu": [3, 3, 3, 3], **settings})


@pytest.mark.parametrize("ipus", [4, 16])
@pytest.mark.parametrize("size", ["small", "base", "large"])
def test_presets(tmp_path, size, ipus):
    ipu_t5.parse_gin(f"ipu/{size}_{ipus}.gin")
    model = ipu_t5.Model(tmp_path)
    assert gin.query_parameter("Model.model_spec").endswith(size)
    workload = runs.workload(T5(SIZES[size]), model.batch_size, Lengths(**model.sequence_length))
    made = model.estimator.plan(workload, model.optimizer)
    assert made.ipus_per_replica * made.replicas == ipus and made.rows_per_step == model.batch_size
    # large_4.gin says that it is at the limit.
    assert max(made.memory) <= IPU_BYTES * (1.01 if (size, ipus) == ("large", 4) else 1)


def test_an_estimate_above_the_limit_is_a_warning(said):
    workload = runs.workload(T5(dataclasses.replace(SIZES["small"], num_layers=1, vocab_size=128)), 1, Lengths(4096, 8))
    IPUEstimator(ipus=1, target="rehearsal").trainer(workload, AdamW(), 0, None).close()
    assert "for the activations of 1 row" in said() and "So compiling may fail" in said()


@pytest.mark.parametrize(
    ("precision", "optimizer", "message"),
    [
        ("float32", AdamW(), "alone take 1,007 MB.*precision='float16' or optimizer_state_offchip=True"),
        ("float16", AdamW(max_grad_norm=1.0), "alone take 1,007 MB.*max_grad_norm=None"),
    ],
)
def test_weights_and_state_that_exceed_an_ipu_are_refused_before_compiling(precision, optimizer, message):
    workload = runs.workload(T5(dataclasses.replace(SIZES["small"], vocab_size=36864)), 1, Lengths(8, 8))
    with pytest.raises(UserError, match=message):  # 63 million parameters, at 16 bytes.
        IPUEstimator(ipus=1, precision=precision, target="rehearsal").trainer(workload, optimizer, 0, None)


@pytest.mark.parametrize("training", [True, False])
def test_the_search_finds_the_smallest_of_all_splits(training):
    profile = runs.workload(T5(SIZES["small"]), 1, Lengths(2048, 512)).profile()
    costs = MemoryEstimate(4, training, 8)

    def fullest(split):
        return max(costs.memory(assign_stages(profile, split, 0), 3, 1))

    splits = [(first, second, 12 - first - second) for first in range(11) for second in range(1, 12 - first)]
    assert fullest(balanced_split(profile, costs, 3, 0, target_bytes=0)) == min(map(fullest, splits))
