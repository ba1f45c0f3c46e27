"""Settings of the network, the optimizers and the estimators that are absurd, of the wrong type, or of no effect."""

import pytest

from ipu_t5 import (
    SGD,
    Adafactor,
    AdamW,
    Architecture,
    DistributedEstimator,
    IPUConfig,
    IPUEstimator,
    LoRA,
    TorchEstimator,
    UserError,
)

SIZES = {
    Architecture: "vocab_size d_model d_kv d_ff num_heads num_layers num_decoder_layers attribute_embeddings "
    "relative_attention_num_buckets relative_attention_max_distance layer_norm_epsilon",
    LoRA: "rank alpha",
    Adafactor: "epsilon1 epsilon2 decay_exponent weight_decay",
    AdamW: "eps weight_decay",
    SGD: "momentum weight_decay",
    TorchEstimator: "micro_batch_size memory_gb",
    DistributedEstimator: "replicas shards stages micro_batch_size memory_gb timeout",
    IPUEstimator: "ipus micro_batch_size inference_batch_size loss_scaling",
    IPUConfig: "replication_factor gradient_accumulation_steps ipus_per_replica device_iterations "
    "inference_device_iterations embedding_serialization_factor",
}
SWITCHES = {
    Architecture: "tie_word_embeddings scale_decoder_outputs cut_cross_attention",
    Adafactor: "multiply_by_parameter_scale factored",
    TorchEstimator: "recompute tune_allocator",
    DistributedEstimator: "recompute tune_allocator",
    IPUConfig: "optimizer_state_offchip enable_half_partials",
}


@pytest.mark.parametrize(("fields", "value"), [(SIZES, 10**12), (SWITCHES, "false")], ids=["sizes", "switches"])
def test_an_absurd_size_or_a_string_for_a_boolean_is_refused_by_name(fields, value):
    for kind, names in fields.items():
        for name in names.split():
            with pytest.raises(UserError, match=name):
                kind(**{name: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"d_model": 30_000, "d_ff": 200_000}, "146 billion parameters, and the limit is 100 billion"),
        ({"relative_attention_num_buckets": 3}, "relative_attention_num_buckets must be a whole number, 4 or more"),
        ({"relative_attention_max_distance": 16}, "relative_attention_max_distance must be a whole number, 17 or more"),
        ({"model_type": "bert"}, "model_type must be one of"),
    ],
)
def test_an_architecture_that_cant_run_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        Architecture(**settings)


def test_the_largest_released_models_are_within_the_limits():
    assert Architecture(d_model=1024, d_kv=128, d_ff=65536, num_heads=128, num_layers=24).d_attention == 16384  # 11B
    assert Architecture(250112, 4096, 256, 16384, 16, 32, feed_forward_proj="gated-silu").is_gated  # UL2, mT5's ids


def test_no_decay_must_name_parameters(make_model, task):
    with pytest.raises(UserError, match=r"'LayerNorm.weight'.*Did you mean 'layer_norm.weight'"):
        make_model(optimizer=AdamW(weight_decay=0.1, no_decay=["bias", "LayerNorm.weight"])).train(task, 1)
    optimizer = AdamW(weight_decay=0.1, no_decay=["bias", "layer_norm.weight", "shared.weight"])
    assert make_model(optimizer=optimizer, lora=LoRA()).train(task, 1)
