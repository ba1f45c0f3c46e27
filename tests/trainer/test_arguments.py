import dataclasses
from pathlib import Path

import huggingface_hub
import pytest
from transformers import HfArgumentParser

from ipu_t5 import UserError
from ipu_t5.trainer import IPUConfig, IPUSeq2SeqTrainingArguments, IPUTrainingArguments, arguments, check_min_version
from ipu_t5.trainer.ipu_config import resolve_config


def test_a_command_line_of_optimum_graphcores(tmp_path):
    IPUConfig(layers_per_ipu=[6, 6], gradient_accumulation_steps=16).save_pretrained(tmp_path)
    flags = (
        "--output_dir out --do_train --evaluation_strategy steps --logging_steps 10 --n_ipu 16 --fp32 --lamb "
        "--loss_scaling 128 --predict_with_generate --generation_num_beams 4 --warmup_ratio 0.25 --report_to none "
        "--lr_scheduler_type cosine --dataloader_mode async_rebatched --pad_on_batch_axis --hub_token secret"
    )
    overrides = "layers_per_ipu=[3 3 3 3],inference_device_iterations=2,"
    overrides += "matmul_proportion=[0.1, 0.2, 0.2, 0.2],enable_half_partials=no"
    more = ["--ipu_config_name", str(tmp_path), "--ipu_config_overrides", overrides]
    (args,) = HfArgumentParser(IPUSeq2SeqTrainingArguments).parse_args_into_dataclasses([*flags.split(), *more])
    assert (args.eval_strategy, args.eval_steps, args.do_eval, args.report_to) == ("steps", 10, True, [])
    assert args.get_warmup_steps(10) == 3
    assert "secret" not in args.to_json_string() + repr(args)
    assert dataclasses.replace(args) == args
    config = resolve_config(None, args)
    assert (config.batch_size_factor(), config.batch_size_factor(for_inference=True)) == (4 * 16, 8 * 2)
    assert (config.matmul_proportion[0], config.enable_half_partials) == (0.1, False)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"push_to_hub": True, "hub_model_id": "a/b/c"}, "hub_model_id must be a repository"),
        ({"neftune_noise_alpha": 5}, "neftune_noise_alpha"),
        ({"optim": "adamw_bnb_8bit"}, "optim must be"),
        ({"lr_scheduler_type": "reduce_lr_on_plateau"}, "lr_scheduler_type"),
        ({"eval_strategy": "steps", "evaluation_strategy": "epoch"}, "contradicts"),
        ({"load_best_model_at_end": True}, "save_strategy"),
        ({"per_device_train_batch_size": 0}, "positive whole number"),
        ({"fp16": "False"}, "fp16 must be True or False"),
        ({"greater_is_better": "no"}, "greater_is_better must be True or False"),
        ({"per_device_eval_batch_size": 10**9}, "at most 65,536"),
        ({"dataloader_num_workers": 10**6}, "dataloader_num_workers must be at most"),
        ({"seed": 2**32}, "seed must be at most"),
        ({"num_train_epochs": 1e300}, "num_train_epochs"),
        ({"adam_beta2": 1}, "adam_beta2"),
        ({"max_grad_norm": float("nan")}, "max_grad_norm"),
        ({"label_names": "labels"}, "must be a list"),
        ({"learning_rat": 0.1}, "'learning_rate'"),
        ({"lr": 0.1}, r"Did you mean 'learning_rate'\?"),
        ({"num_epochs": 2}, r"Did you mean 'num_train_epochs'\?"),
        ({"batch_size": 2}, r"Did you mean 'per_device_train_batch_size'\?"),
        ({"zzz": 2}, r"'zzz'\. docs/api.md lists them"),
        ({"logging_steps": 2.5}, "logging_steps"),
        ({"ipu_config_overrides": "device_iteration=2"}, "Did you mean 'device_iterations'"),
        ({"ipu_config_overrides": "device_iterations=two"}, "whole number"),
        ({"ipu_config_overrides": "device_iterations"}, "name=value"),
        ({"ipu_config_overrides": "ipus_per_replica=4", "n_ipu": 2}, "multiple"),
    ],
)
def test_bad_arguments_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        resolve_config(None, IPUTrainingArguments("out", **settings))


@pytest.mark.parametrize(
    "settings, named",
    [
        ({"save_strategy": "epoch", "lr_scheduler_type": "constant"}, []),
        ({"save_strategy": "epoch", "save_steps": 5}, ["save_steps"]),
        ({"lr_scheduler_type": "constant", "warmup_steps": 5}, ["warmup_steps"]),
        ({"warmup_ratio": 0.1, "warmup_steps": 5}, ["warmup_ratio"]),
    ],
)
def test_an_argument_that_another_overrules_is_named(settings, named):
    assert [message.split()[0] for message in IPUTrainingArguments("out", **settings).unused()] == named


def test_the_manual_lists_every_argument_that_is_not_honoured():
    manual = (Path(__file__).parents[2] / "docs" / "trainer.md").read_text(encoding="utf-8")
    names = [
        field.name
        for group in (arguments.IgnoredArguments, arguments.UnsupportedArguments)
        for field in dataclasses.fields(group)
    ]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_the_hubs_options(tmp_path, monkeypatch):
    IPUConfig(device_iterations=3).save_pretrained(tmp_path)
    asked = []
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a, **k: asked.append((a, k)) or str(tmp_path / "ipu_config.json")
    )
    for name in (tmp_path, "someone/layout"):
        config = IPUConfig.from_pretrained(name, cache_dir=None, revision="v1", use_auth_token=True, seed=1)
        assert (config.device_iterations, config.seed) == (3, 1)
    assert asked == [(("someone/layout", "ipu_config.json"), {"endpoint": None, "revision": "v1", "token": True})]


def test_assigning_to_a_config_is_checked():
    config = IPUConfig()
    config.layers_per_ipu = [1, 2]
    with pytest.raises(UserError, match="device_iterations"):
        config.device_iterations = 0
    assert (config.inference_ipus_per_replica, config.device_iterations) == (2, 1)


def test_check_min_version():
    check_min_version("0.6.0.dev0")
    with pytest.raises(ImportError, match=r"transformers\.utils"):
        check_min_version("4.29.0")
