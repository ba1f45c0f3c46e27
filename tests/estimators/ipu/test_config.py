"""`IPUConfig`, and its files."""

import json

import pytest

from ipu_t5 import IPUConfig, IPUEstimator, UserError


def test_defaults_are_optimums():
    config = IPUConfig()
    assert (config.layers_per_ipu, config.ipus_per_replica, config.matmul_proportion) == ([-1], 1, 0.2)
    assert (config.gradient_accumulation_steps, config.replication_factor, config.device_iterations) == (1, 1, 1)
    assert (config.embedding_serialization_factor, config.output_mode, config.seed) == (1, "final", None)
    assert [name for name, value in config.to_dict().items() if value is True] == ["enable_half_partials"]
    assert config.cache_dir is None and IPUConfig(executable_cache_dir="disabled").cache_dir is None


@pytest.mark.parametrize(
    ("given", "layers", "ipus", "proportion"),
    [
        ({"layers_per_ipu": (3, 9), "matmul_proportion": [0.1, 0.3]}, [3, 9], 2, [0.1, 0.3]),
        ({"ipus_per_replica": 4, "matmul_proportion": 0.4}, [-1], 4, 0.4),
        ({"layers_per_ipu": [3, 9], "matmul_proportion": [0.1, 0.3], "inference_layers_per_ipu": [-1]}, [-1], 1, 0.2),
    ],
)
def test_inference_fields_follow_those_for_training(given, layers, ipus, proportion):
    mode = IPUConfig(**given).mode(for_inference=True)
    assert (mode.layers_per_ipu, mode.ipus_per_replica, mode.matmul_proportion) == (layers, ipus, proportion)


def test_derived_fields_follow_a_change_to_those_given():
    config = IPUConfig(layers_per_ipu=[6, 6], inference_matmul_proportion=0.4)
    assert IPUConfig(**config.as_given()) == config
    changes = {"layers_per_ipu": [3, 3, 3, 3], "serialized_projection_splits_per_ipu": [4, 0, 0, 0]}
    assert IPUConfig(**{**config.as_given(), **changes}) == IPUConfig(**changes, inference_matmul_proportion=0.4)


def test_batch_size_factor():
    config = IPUConfig(2, 4, gradient_accumulation_steps=9, device_iterations=3, inference_device_iterations=5)
    assert (config.batch_size_factor(), config.batch_size_factor(for_inference=True)) == (54, 20)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"replication_factor": 0}, "replication_factor must be a positive"),
        ({"gradient_accumulation_steps": 2.0}, "gradient_accumulation_steps must be a positive"),
        ({"inference_device_iterations": -1}, "inference_device_iterations"),
        ({"layers_per_ipu": 12}, "must be a list"),
        ({"layers_per_ipu": [3, -2]}, "Each entry"),
        ({"layers_per_ipu": [6, 6], "ipus_per_replica": 4}, "one entry for each IPU"),
        ({"ipus_per_replica": 4, "matmul_proportion": [0.1]}, "one entry for each IPU"),
        ({"matmul_proportion": 20}, "from 0 to 1"),
        ({"output_mode": "finale"}, "Did you mean 'final'"),
        ({"optimizer_state_offchip": "yes"}, "True or False"),
        ({"executable_cache_dir": None}, "must be a path"),
        ({"projection_serialization_factor": 2, "serialized_projection_splits_per_ipu": [2]}, "exclude each other"),
        ({"ipus_per_replica": 3, "serialized_embedding_splits_per_ipu": [1, 0, 1]}, "adjacent"),
        ({"execute_encoder_on_cpu_for_generation": True}, "always runs on the IPU"),
    ],
)
def test_bad_fields(given, message):
    with pytest.raises(UserError, match=message):
        IPUConfig(**given)


@pytest.mark.parametrize(
    "given",
    [{"ipus": 6}, {"ipus": 128}, {"precision": "bfloat16"}, {"target": "cpu"}, {"config": {}}, {"loss_scaling": 0}],
)
def test_bad_estimator_settings(given):
    with pytest.raises(UserError, match=next(iter(given))):
        IPUEstimator(**given)


def test_round_trip_through_a_folder_a_file_and_the_hub(tmp_path, model_hub):
    config = IPUConfig(layers_per_ipu=[0, 6, 6], serialized_projection_splits_per_ipu=[4, 0, 0], seed=3)
    config.save_pretrained(tmp_path / "new")
    file = tmp_path / "new" / "ipu_config.json"
    model_hub.publish("owner/t5-ipu", file.parent)
    assert [IPUConfig.from_pretrained(source) for source in (file.parent, file, "owner/t5-ipu")] == [config] * 3
    assert IPUConfig.from_pretrained(file, seed=4).seed == 4


def test_older_files(tmp_path, said):
    old = {
        "replication_factor": {"pod4": 1, "pod16": 4, "default": 2},
        "embedding_serialization_factor": 0,
        "sharded_execution_for_inference": True,
        "use_popdist": False,
        "decompose_grad_sum": False,
        "profile_dir": "",
        "optimum_version": "1.0",
        "torch_dtype": None,
        "id2label": {"0": "LABEL_0"},
    }
    (tmp_path / "ipu_config.json").write_text(json.dumps(old))
    assert IPUConfig.from_pretrained(tmp_path) == IPUConfig(replication_factor=2)
    assert IPUConfig.from_pretrained(tmp_path, pod_type="pod16").replication_factor == 4
    assert "Ignoring sharded_execution_for_inference" in said()


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "There is no"), ("{", "valid JSON"), ("[]", "JSON object"), ('{"layer_per_ipu": [1]}', "'layers_per_ipu'")],
)
def test_bad_files(tmp_path, text, message):
    if text:
        (tmp_path / "ipu_config.json").write_text(text)
    with pytest.raises(UserError, match=message):
        IPUConfig.from_pretrained(tmp_path)
