"""The jobs that gin's `run.mode` chooses among, for the `ipu_t5_mesh_transformer` command."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

from ipu_t5.checkpoints.gin_parser import Binding
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager, run_folder
from ipu_t5.compat.mesh import training
from ipu_t5.compat.mesh.config import IGNORED_DEVICES, MeshConfig, is_unknown
from ipu_t5.compat.mesh.gin_reader import NATIVE_RUN, GinReader, import_module, merge_bindings
from ipu_t5.compat.mesh.inference import Inference
from ipu_t5.compat.released_models import log_once
from ipu_t5.config.registry import default_estimator
from ipu_t5.core.checks import check_choice
from ipu_t5.core.errors import UserError, did_you_mean
from ipu_t5.core.lengths import Lengths, rows_per_step
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import on_command_line
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.add_task import add_task
from ipu_t5.data.public_datasets import DATA_DIR_VARIABLE

_MODES = ("train", "eval", "score_eval", "infer", "score_from_strings", "score_from_dataset", "export_infer")
_SYNONYMS = {"export": "export_infer", "export_score": "export_infer"}
_PARAMETER = "--gin_param"


def read_gin(flags: argparse.Namespace) -> list[Binding]:
    """Imports the user's modules, sets the data folders, and returns the bindings of the gin files and parameters."""
    if flags.tpu or flags.tpu_job_name or flags.tpu_zone or flags.gcp_project:
        log_once(IGNORED_DEVICES)
    for module in flags.module_import or ["t5.data.mixtures"]:
        import_module(module, "--module_import")
    if flags.t5_tfds_data_dir:
        seqio.set_tfds_data_dir_override(flags.t5_tfds_data_dir)
        if Path(flags.t5_tfds_data_dir).is_dir():
            os.environ.setdefault(DATA_DIR_VARIABLE, flags.t5_tfds_data_dir)
    seqio.add_global_cache_dirs(flags.additional_task_cache_dirs)
    reader = GinReader(flags.gin_location_prefix)
    bindings = [binding for file in flags.gin_file for binding in reader.file(file)]
    bindings += [binding for text in flags.gin_param for binding in reader.text(text, _PARAMETER)]
    dead = {name.rpartition(".")[2] for name in flags.additional_deprecated_gin_references}
    skipped = [each for each in bindings if is_unknown(each) and (flags.skip_all_gin_unknowns or each.name in dead)]
    if skipped:
        log.warning(f"Skipping the gin bindings of {', '.join(sorted({each.key for each in skipped}))}, as asked.")
    return [binding for binding in bindings if binding not in skipped]


def checked_config(bindings: list[Binding]) -> MeshConfig:
    """The config that the command's bindings make. It warns of a --gin_param macro that nothing uses."""
    config = MeshConfig(merge_bindings(bindings))
    _warn_of_unused_macros(config)
    return config


def run_mode(config: MeshConfig, model_dir: str) -> None:
    """Does the job that `run.mode` names."""
    mode = config.bindings.get("run.mode", "train")
    mode = check_choice("run.mode", _SYNONYMS.get(str(mode), mode), _MODES)
    with config.applied(training=mode == "train"):
        if mode == "train":
            _train(config, model_dir)
        else:
            _infer(config, model_dir, mode)


def _warn_of_unused_macros(config: MeshConfig) -> None:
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
    if config.reference_name("run.train_dataset_fn") == "tsv_dataset_fn":
        files = {"train": config.required("tsv_dataset_fn.filename", "which TSV file to train on")}
        task = add_task("tsv", files, inputs=0, targets=1, format="tsv", header=False, quoting="none").name
        vocabulary = config.vocabulary()
    else:
        task = config.required("mesh_train_dataset_fn.mixture_or_task_name", "which Task to train on")
        vocabulary = None
    split = config.get("run.dataset_split", "train")
    training.train(config, folder, task, _train_steps(config), initial, split, vocabulary)


def _train_steps(config: MeshConfig) -> int:
    """The total to train to. Unless told, Mesh makes as many steps as hold 2 ** 36 tokens."""
    if config.bindings.find("run.train_steps") and config.reference_name("run.train_steps") != "auto_train_steps":
        return config.get("run.train_steps")
    lengths = Lengths(*(config.lengths()[name] for name in Lengths._fields))
    size = config.training_settings()["batch_size"]
    rows = rows_per_step(size, lengths, default_estimator().data_parallelism)
    return int(config.get("auto_train_steps.train_tokens", 2**36)) // (rows * max(lengths))


def _infer(config: MeshConfig, model_dir: str, mode: str) -> None:
    job = Inference(config, model_dir)
    steps = config.get("run.eval_checkpoint_step")
    split = config.get("run.dataset_split", "train")
    if mode in ("eval", "score_eval"):
        task = config.required("mesh_eval_dataset_fn.mixture_or_task_name", "which Task to evaluate")
        fit_lengths = config.get("run.sequence_length", 512) is None
        job.eval(task, steps, config.get("run.eval_summary_dir"), split, mode == "score_eval", fit_lengths)
    elif mode == "infer":
        inputs = config.required("decode_from_file.input_filename", "which file to read")
        job.predict(inputs, config.required("decode_from_file.output_filename", "which file to write"), steps, None)
    elif mode == "export_infer":
        with on_command_line({"export_dir": "run.export_path", "overwrite=True": "`ipu-t5 export --overwrite`"}):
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
