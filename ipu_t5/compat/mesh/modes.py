"""What the command does once its flags are parsed: one of `run.mode`'s jobs, or a call to `MtfModel`."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path
from typing import Any

from ipu_t5.checkpoints.gin_parser import Binding
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager, run_folder
from ipu_t5.compat.mesh import training
from ipu_t5.compat.mesh.config import IGNORED_DEVICES, MeshConfig, is_unknown
from ipu_t5.compat.mesh.files import NATIVE_RUN, GinReader, import_module, layered
from ipu_t5.compat.mesh.inference import Inference
from ipu_t5.compat.released import note
from ipu_t5.compat.t5.models import MtfModel
from ipu_t5.config.registry import default_estimator
from ipu_t5.core.checks import check_choice
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.lengths import Lengths, rows_per_step
from ipu_t5.core.logging import log
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.add_task import add_task
from ipu_t5.data.public_files import DATA_DIR_VARIABLE

_MODES = ("train", "eval", "score_eval", "infer", "score_from_strings", "score_from_dataset", "export_infer")
_SYNONYMS = {"export": "export_infer", "export_score": "export_infer"}
_PARAMETER = "--gin_param"


def run(flags: argparse.Namespace) -> None:
    if flags.tpu or flags.tpu_job_name or flags.tpu_zone or flags.gcp_project:
        note(IGNORED_DEVICES)
    for module in flags.module_import or ["t5.data.mixtures"]:
        import_module(module, "--module_import")
    if flags.t5_tfds_data_dir:
        seqio.set_tfds_data_dir_override(flags.t5_tfds_data_dir)
        if Path(flags.t5_tfds_data_dir).is_dir():
            os.environ.setdefault(DATA_DIR_VARIABLE, flags.t5_tfds_data_dir)
    seqio.add_global_cache_dirs(flags.additional_task_cache_dirs)
    bindings = _read_gin(flags)
    config = MeshConfig(layered(bindings))
    _warn_of_idle_macros(config)
    if flags.use_model_api:
        with config.in_force(training=flags.mode in ("train", "finetune")):
            _call_the_model(flags, [str(binding) for binding in bindings if binding.name != "MtfModel"])
        return
    mode = config.bindings.get("run.mode", "train")
    mode = check_choice("run.mode", _SYNONYMS.get(str(mode), mode), _MODES)
    with config.in_force(training=mode == "train"):
        _train(config, flags.model_dir) if mode == "train" else _infer(config, flags.model_dir, mode)


def _read_gin(flags: argparse.Namespace) -> list[Binding]:
    reader = GinReader(flags.gin_location_prefix)
    bindings = [binding for file in flags.gin_file for binding in reader.file(file)]
    bindings += [binding for text in flags.gin_param for binding in reader.text(text, _PARAMETER)]
    dead = {name.rpartition(".")[2] for name in flags.additional_deprecated_gin_references}
    skipped = [each for each in bindings if is_unknown(each) and (flags.skip_all_gin_unknowns or each.name in dead)]
    if skipped:
        log.warning(f"Skipping the gin bindings of {', '.join(sorted({each.key for each in skipped}))}, as asked.")
    return [binding for binding in bindings if binding not in skipped]


def _warn_of_idle_macros(config: MeshConfig) -> None:
    used = {name for binding in config.bindings for name in re.findall(r"%([\w./]+)", repr(binding.value))}
    for binding in config.bindings:
        if not binding.argument and binding.source == _PARAMETER and binding.name not in used:
            log.warning(f"No gin file uses the macro {binding.name}.{did_you_mean(binding.name, used)}")


def _train(config: MeshConfig, model_dir: str) -> None:
    folder = run_folder(model_dir)
    initial = config.get("run.init_checkpoint", config.get("tpu_estimator_model_fn.init_checkpoint"))
    if record := config.get(NATIVE_RUN):
        raise UserError(f"{record} is from a run without Mesh's settings. Train it on with ipu-t5, or leave it out.")
    if not (config.architecture or initial or MeshAwareManager(folder).latest()):
        raise UserError("Say which model to train, as with --gin_file=models/t5.1.0.small.gin, or an init_checkpoint.")
    if config.names("run.train_dataset_fn") == "tsv_dataset_fn":
        files = {"train": config.required("tsv_dataset_fn.filename", "which TSV file to train on")}
        task: Any = add_task("tsv", files, inputs=0, targets=1, format="tsv", header=False, quoting="none").name
        vocabulary = config.vocabulary()
    else:
        task = config.required("mesh_train_dataset_fn.mixture_or_task_name", "which Task to train on")
        vocabulary = None
    split = config.get("run.dataset_split", "train")
    training.train(config, folder, task, _train_steps(config), initial, split, vocabulary)


def _train_steps(config: MeshConfig) -> int:
    """Unless told, Mesh makes as many as hold 2 ** 36 tokens."""
    if config.bindings.find("run.train_steps") and config.names("run.train_steps") != "auto_train_steps":
        return config.get("run.train_steps")
    lengths = Lengths(*(config.lengths()[name] for name in Lengths._fields))
    size = config.training_settings()["batch_size"]
    rows = rows_per_step(size, lengths, default_estimator().data_parallelism)
    return int(config.get("auto_train_steps.train_tokens", 2**36)) // (rows * max(lengths))


def _infer(config: MeshConfig, model_dir: str, mode: str) -> None:
    job, steps = Inference(config, model_dir), config.get("run.eval_checkpoint_step")
    split = config.get("run.dataset_split", "train")
    if mode in ("eval", "score_eval"):
        task = config.required("mesh_eval_dataset_fn.mixture_or_task_name", "which Task to evaluate")
        fit_lengths = config.get("run.sequence_length", 512) is None
        job.eval(task, steps, config.get("run.eval_summary_dir"), split, mode == "score_eval", fit_lengths)
    elif mode == "infer":
        inputs = config.required("decode_from_file.input_filename", "which file to read")
        job.predict(inputs, config.required("decode_from_file.output_filename", "which file to write"), steps, None)
    elif mode == "export_infer":
        job.export(config.get("run.export_path"), config.get("run.export_checkpoint_step"), None)
    else:
        output = config.required("save_scores.scores_filename", "where to write the scores")
        if mode == "score_from_dataset":
            task = config.required("mesh_eval_dataset_fn.mixture_or_task_name", "which Task to score")
            job.score(None, None, task, split, output, steps, None)
        else:
            texts = [
                config.required(f"score_from_strings.{side}", f"where the {side} are") for side in ("inputs", "targets")
            ]
            job.score(texts[0], texts[1], None, None, output, steps, None)


def _call_the_model(flags: argparse.Namespace, bindings: list[str]) -> None:
    lengths = {"inputs": flags.input_sequence_length, "targets": flags.target_sequence_length}
    model = MtfModel(
        flags.model_dir, None, batch_size=flags.batch_size, sequence_length=lengths, extra_gin_bindings=bindings
    )
    steps = {"latest": -1, "all": "all", "specific": flags.checkpoint_steps}[flags.checkpoint_mode]
    if flags.mode == "train":
        model.train(flags.mixture_or_task, flags.train_steps)
    elif flags.mode == "finetune":
        step = flags.checkpoint_steps[0] if flags.checkpoint_steps else -1
        model.finetune(flags.mixture_or_task, flags.train_steps, flags.pretrained_model_dir, step)
    elif flags.mode == "eval":
        model.eval(flags.mixture_or_task, steps, flags.eval_summary_dir, flags.eval_split)
    elif flags.mode == "predict":
        model.predict(flags.input_file, flags.output_file, steps, flags.beam_size, flags.temperature, flags.keep_top_k)
    elif flags.mode == "score":
        model.score(flags.input_file, flags.target_file, scores_file=flags.output_file, checkpoint_steps=steps)
    else:
        model.export(flags.export_dir, steps)
