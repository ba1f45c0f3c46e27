"""`Model.plan` and `ipu-t5 plan`: verdicts from a config alone, and remedies that fit when they are followed."""

import json
import re
import shlex
import shutil

import gin
import pytest
import transformers

import ipu_t5
from ipu_t5 import IPUConfig, IPUEstimator, UserError
from ipu_t5.cli import main

FLAN_XL = {"d_model": 2048, "d_ff": 5120, "num_heads": 32, "num_layers": 24}
FLAN_XL.update(feed_forward_proj="gated-gelu", tie_word_embeddings=False)
T5_11B = {"d_model": 1024, "d_ff": 65536, "d_kv": 128, "num_heads": 128, "num_layers": 24}

pytestmark = pytest.mark.usefixtures("no_poptorch")


@pytest.fixture
def plan(tmp_path, capsys):
    """Runs the command on a folder that has only a config. Returns its status, and all that it printed."""

    def run(flags, **sizes):
        gin.clear_config()
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "t5", **sizes}))
        status = main(["plan", f"--model_dir={tmp_path / 'new'}", f"--model_spec={tmp_path}", *shlex.split(flags)])
        return status, "".join(capsys.readouterr())

    return run


def remedies(report):
    return re.findall(r"^  ([\d,]+ MB) on the fullest of \d+ IPUs?: (.*)", report, re.MULTILINE)


def follow_remedies(plan, flags, report, **sizes):
    """Checks that each gives the estimate that was promised, and returns them."""
    for promised, remedy in remedies(report):
        status, followed = plan(f"{flags} {remedy}", **sizes)
        assert status == 0 and "Training should fit" in followed and "Inference should fit" in followed
        assert f"need {promised}" in followed and not remedies(followed)
    return [remedy for _, remedy in remedies(report)]


@pytest.mark.slow  # For importing Transformers' T5.
def test_a_config_is_enough_and_counts_as_transformers_does(plan):
    sizes = {"d_model": 32, "d_ff": 48, "num_layers": 2, "feed_forward_proj": "gated-gelu"}
    status, report = plan("--gin_file ipu/small_4.gin --gin_param 'IPUEstimator.ipus = 1'", **sizes)
    expected = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).num_parameters()
    expected -= 2 * sizes["d_model"]  # The planner leaves out the two final norms.
    assert status == 0 and report.count(f" {expected:,} ") == 2
    assert "Training should fit" in report and "Inference should fit" in report and not remedies(report)


def test_rows_that_are_far_too_long_fail_for_their_activations(plan):
    flags = "--gin_file ipu/small_4.gin"
    status, report = plan(f"{flags} --sequence_length 4096")
    assert status == 2 and "Training doesn't fit" in report
    total, uses = re.search(r"Inference doesn't fit.* need ([\d,]+) MB of its 900 MB: (.*)", report).groups()
    assert re.match(r"[\d,]+ MB for the activations", uses)
    shares = [int(size.replace(",", "")) for size in re.findall(r"([\d,]+) MB", uses)]
    assert sum(shares) == pytest.approx(int(total.replace(",", "")), abs=2)
    assert follow_remedies(plan, flags, report) == ["--sequence_length 1024"]
    assert plan("--gin_file ipu/small_4.gin --sequence_length 2048")[1].count("should fit.") < 2


@pytest.mark.slow
def test_a_layout_at_the_limit_passes_with_each_kind_of_remedy(plan):
    sizes = {"d_model": 1024, "d_ff": 4096, "num_heads": 16, "num_layers": 24}
    status, report = plan("--gin_file ipu/large_4.gin", **sizes)
    assert status == 0 and "Training may not fit" in report and "Inference should fit" in report
    assert follow_remedies(plan, "--gin_file ipu/large_4.gin", report, **sizes) == [
        '--gin_param "IPUEstimator.ipus = 8"',
        "--lora_rank 8",
        "--gin_param \"Model.sequence_length = {'inputs': 64, 'targets': 32}\"",
    ]


def test_a_bad_split_is_handed_back_to_the_planner(plan):
    flags = "--gin_file ipu/base_4.gin --gin_param 'IPUConfig.layers_per_ipu = [1, 1, 1, 21]'"
    sizes = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 12}
    status, report = plan(flags, **sizes)
    assert status == 0 and "Training may not fit. IPU 3" in report
    assert follow_remedies(plan, flags, report, **sizes)[0] == '--gin_param "IPUConfig.layers_per_ipu = [-1]"'


def test_inference_alone_can_fail_and_python_gets_keywords(tmp_path):
    estimator = IPUEstimator(IPUConfig(layers_per_ipu=[3, 3, 3, 3]), inference_batch_size=16)
    with pytest.raises(
        UserError, match=r"Training should fit.*\nInference doesn't fit.*activations of 16 rows"
    ) as error:
        ipu_t5.Model(tmp_path, ipu_t5.Architecture(), estimator=estimator).plan()
    assert [remedy for _, remedy in remedies(str(error.value))] == ["inference_batch_size=None", "sequence_length=64"]


@pytest.mark.slow
def test_t5_11b_has_layers_that_no_ipu_can_train(plan):
    status, report = plan("--gin_file ipu/large_16.gin", **T5_11B)
    assert status == 2 and "One layer alone holds 1,074 MB" in report  # 268 million weights, and their gradients.
    (remedy,) = follow_remedies(plan, "--gin_file ipu/large_16.gin", report, **T5_11B)
    assert "ipus = 64" in remedy and "--lora_rank" in remedy


def test_a_table_that_no_ipu_can_hold_has_no_remedy(plan):
    status, report = plan("--gin_file ipu/small_4.gin", vocab_size=2**20, num_layers=1)
    assert status == 2 and "The embedding alone holds" in report and "Nothing that the planner tried fits" in report


def test_the_preset_for_flan_t5_xl(plan):
    status, report = plan("--gin_file ipu/flan_xl_16.gin", **FLAN_XL)
    assert status == 0 and report.count("should fit.") == 2 and "16 in a replica x 1 replicas" in report
    ipu_t5.parse_gin("ipu/flan_xl_16.gin")
    assert gin.query_parameter("Model.model_spec") == "google/flan-t5-xl"


def test_a_runs_adapters_and_a_recipes_modules_are_planned_without_its_weights(make_model, task):
    model = make_model(lora=ipu_t5.LoRA(2))
    model.train(task, 1)
    estimator = IPUEstimator(ipus=1)
    shutil.rmtree(next(model.model_dir.glob("base-*")))

    def parameters(report):
        return [int(count.replace(",", "")) for count in re.findall(r"head +([\d,]+)", report)]

    training, inference = parameters(make_model(estimator=estimator).plan())
    assert training - inference == 6 * 2 * 2 * (32 + 24)  # Attentions x (q, v) x rank x (d_model + d_attention)
    cycle = ipu_t5.Cycle(attribute_embedding=True)
    with_attributes = make_model("new", estimator=estimator, optimizer="adamw", objective=cycle).plan()
    assert parameters(with_attributes)[0] != inference
