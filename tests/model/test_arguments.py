"""Every public call refuses an unknown keyword, text for a boolean and an absurd size, before any work."""

import inspect
import math

import pytest

import ipu_t5
from ipu_t5 import Decoding, Model, UserError, schedules
from ipu_t5.compat.t5.models import MtfModel
from ipu_t5.core import setting_names
from ipu_t5.core.setting_names import advice, on_command_line, setting
from tests import tiny


@pytest.mark.parametrize(
    ("call", "keyword", "meant"),
    [
        ("Model", "learning_rate", "'learning_rate_schedule'"),
        ("Model", "per_device_train_batch_size", "'batch_size'"),
        ("Model", "output_dir", "'model_dir'"),
        ("Model", "batchsize", "'batch_size'"),
        ("Model", "num_beams", "'beam_size', an argument of Decoding"),
        ("train", "max_steps", "'steps'"),
        ("train", "batch_size", "'batch_size', an argument of Model"),
        ("predict", "num_beams", "'beam_size'"),
        ("predict", "max_new_tokens", "'max_length'"),
        ("predict", "do_sample", "'temperature'"),
        ("predict", "num_return_sequences", "'n_best'"),
        ("predict", "return_score", "'return_scores'"),
        ("eval", "top_k", "'keep_top_k'"),
        ("export", "output_dir", "'export_dir'"),
        ("Decoding", "length_penalty", "'alpha'"),
        ("Validation", "eval_steps", "'every'"),
        ("LoRA", "r", "'rank'"),
        ("AdamW", "lr", "'learning_rate_schedule', an argument of Model"),
        ("TorchEstimator", "bf16", "'precision'"),
        ("Architecture", "num_layer", "'num_layers'"),
        ("add_mixture", "temprature", "'temperature'"),
        ("write_report", "output", "'output_file'"),
        ("plot", "output", "'output_file'"),
        ("parse_gin", "binding", "'bindings'"),
    ],
)
def test_an_unknown_keyword_suggests_ours(call, keyword, meant, make_model):
    function = getattr(ipu_t5, call, None) or getattr(make_model(), call)
    with pytest.raises(UserError, match=rf"^{call} has no argument '{keyword}'\. Did you mean {meant}.*\?$") as caught:
        function(**{keyword: 1})
    assert isinstance(caught.value, TypeError)


def test_each_suggestion_is_a_real_argument():
    for key in setting_names._OTHER_NAMES:
        owner, *method, argument = key.split(".")
        call = getattr(getattr(ipu_t5, owner), method[0]) if method else getattr(ipu_t5, owner)
        assert argument in inspect.signature(call).parameters or key == "add_task.separator"


def booleans():
    """Each argument that is annotated `bool`, of the classes that gin configures and of `Model`'s methods."""
    classes = [each for each in map(vars(ipu_t5).get, ipu_t5.__all__) if inspect.isclass(each)]
    methods = [Model.predict, Model.eval, Model.export]
    for call in [*classes, schedules.LinearDecay, *methods]:
        for name, parameter in inspect.signature(call.__init__ if inspect.isclass(call) else call).parameters.items():
            if str(parameter.annotation).startswith("bool"):
                yield call, name


def test_text_is_no_boolean(make_model, task):
    model = make_model()
    for name in ipu_t5.__all__:
        getattr(ipu_t5, name)
    leading = {Model: ["run"], Model.predict: [model, ["red"]], Model.eval: [model, task], Model.export: [model]}
    found = list(booleans())
    assert len(found) > 20
    for call, name in found:
        with pytest.raises(UserError, match=f"{name} must be True"):
            call(*leading.get(call, ()), **{name: "false"})


@pytest.mark.parametrize(
    ("call", "keywords", "message"),
    [
        ("Model", {"batch_size": 65_537}, "batch_size must be at most 65,536"),
        ("Model", {"batch_size": ("tokens_per_batch", 2**40)}, "Use at most 65,536"),
        ("Model", {"batch_size": ("sequences_per_batch", 2**40)}, "Use at most 65,536"),
        ("Model", {"sequence_length": 10**9}, "sequence_length must be at most 131,072"),
        ("Model", {"sequence_length": {"inputs": 8, "targets": 10**9}}, "must be at most 131,072"),
        ("Model", {"seed": 2**64}, "seed must be at most"),
        ("Model", {"keep_checkpoint_max": 10**30}, "must be at most"),
        ("Model", {"learning_rate_schedule": math.inf}, "must be a finite number"),
        ("Model", {"learning_rate_schedule": 10**400}, "must be a finite number"),
        ("Model", {"dropout_rate": math.nan}, "dropout_rate must be"),
        ("train", {"steps": 10**13}, "steps must be at most"),
        ("train", {"steps": 1, "first_step": 10**13}, "first_step must be at most"),
        ("predict", {"beam_size": 1025}, "beam_size must be at most 1,024"),
        ("predict", {"n_best": 10**6, "temperature": 1}, "n_best must be at most 1,024"),
        ("predict", {"max_length": 10**9}, "max_length must be at most 131,072"),
        ("predict", {"temperature": 1e-320}, "temperature must be"),
        ("predict", {"beam_size": 2, "alpha": 1e6}, "alpha must be"),
        ("predict", {"seed": 2**64}, "seed must be at most"),
    ],
)
def test_an_absurd_size_is_refused(call, keywords, message, make_model, tmp_path):
    leading = {"Model": [], "train": ["no_task_is_read"], "predict": [["red"]]}[call]
    with pytest.raises(UserError, match=message):
        (make_model if call == "Model" else getattr(make_model(), call))(*leading, **keywords)
    assert not (tmp_path / "run").exists()


def test_the_limits_themselves_work(make_model, task):
    model = make_model(seed=2**64 - 1, sequence_length=131_072)
    assert math.isfinite(model.train(task, 1)[0]["loss"])
    greedy = model.predict(["red"], max_length=3)
    assert model.predict(["red"], max_length=3, temperature=1e-30) == greedy
    assert len(model.predict(["red"], decoding=Decoding(1024, alpha=49.9, max_length=3), n_best=1024)[0]) == 1024


def test_an_option_that_the_search_would_not_use_is_named(make_model, task, said):
    model = make_model()
    model.predict(["red"], beam_size=2, alpha=1.0, max_length=2)
    assert "alpha" not in said()
    model.predict(["red"], alpha=1.0, max_length=2)
    assert "Only beam search uses alpha" in said()
    model.eval(task, rank_labels=tiny.WORDS, beam_size=2)
    assert "rank_labels generates nothing, so it has no use for beam_size" in said()
    assert (said().count("hit the length cap"), said().count("Raise max_length")) == (1, 1)


def test_cut_targets_are_blamed_on_the_setting_that_cuts_them(make_model, task, said):
    make_model().eval(task, max_length=2)
    assert "a max_length of 3 would hold" in said() and "sequence_length" not in said()
    make_model(sequence_length={"inputs": 16, "targets": 2}).eval(task)
    assert "a sequence_length of 3 would hold" in said()


def test_the_t5_librarys_methods_refuse_text_for_a_boolean(task, tmp_path):
    with pytest.raises(UserError, match="eval_with_score must be True or False"):
        MtfModel(tmp_path, None).eval(task, eval_with_score="false")


def test_a_setting_is_spelled_for_the_front_door():
    def spelled():
        forms = [("header",), ("header", False), ("separator", ";"), ("strict", True), ("lora", None), ("other", 1)]
        return [*(setting(*form) for form in forms), advice(python="call", command_line="command")]

    with on_command_line(
        {"header": "--header", "separator": "--separator", "strict=True": "--strict", "lora": "Model.lora"}
    ):
        flags = ["--header", "--header false", "--separator ';'", "--strict", '--gin_param "Model.lora = None"']
        assert spelled() == [*flags, "other=1", "command"]
    assert spelled() == ["header", "header=False", "separator=';'", "strict=True", "lora=None", "other=1", "call"]
