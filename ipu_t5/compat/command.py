"""The `ipu_t5_mesh_transformer` command, which takes `t5_mesh_transformer`'s flags."""

from __future__ import annotations

import argparse
import itertools
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

from ipu_t5.cli import exit_status
from ipu_t5.compat import install
from ipu_t5.core.errors import UserError
from ipu_t5.core.processes import is_first_process
from ipu_t5.core.setting_names import on_command_line

if TYPE_CHECKING:
    from ipu_t5.compat.t5.models import MtfModel

PROGRAM = "ipu_t5_mesh_transformer"

# Each mode of --use_model_api, with the flags that it needs.
_MODES = {
    "train": [],
    "finetune": ["pretrained_model_dir"],
    "eval": [],
    "predict": ["input_file", "output_file"],
    "score": ["input_file", "target_file", "output_file"],
    "export_predict": [],
    "export_score": [],
    "export": [],  # Earlier releases' name.
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with `argv`, by default the process's own, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    flags = _parser().parse_args(words)
    return exit_status(PROGRAM, lambda: _run(flags, words))


def _run(flags: argparse.Namespace, words: Sequence[str]) -> None:
    _check_flags(flags)
    install()  # For the user's --module_import, which imports t5.
    from ipu_t5.checkpoints.mesh.checkpoint import run_folder  # These load torch, which --help needn't wait for.
    from ipu_t5.compat.released_models import is_in_cloud

    folder = Path(flags.model_dir) if is_in_cloud(flags.model_dir) else run_folder(flags.model_dir)
    is_logged = _log_command(folder, words)
    try:
        _run_job(flags)
    finally:
        if not is_logged:  # A new run's folder exists only now, and a mistyped one still doesn't.
            _log_command(folder, words)


def _run_job(flags: argparse.Namespace) -> None:
    from ipu_t5.compat.mesh import modes  # These load seqio.
    from ipu_t5.compat.t5.models import MtfModel  # The stand-in also defines configurables that gin files may bind.

    bindings = modes.read_gin(flags)
    config = modes.checked_config(bindings)
    if not flags.use_model_api:
        modes.run_mode(config, flags.model_dir)
        return
    with config.applied(training=flags.mode in ("train", "finetune")):
        model = MtfModel(
            flags.model_dir,
            None,
            batch_size=flags.batch_size,
            sequence_length={"inputs": flags.input_sequence_length, "targets": flags.target_sequence_length},
            extra_gin_bindings=[str(binding) for binding in bindings if binding.name != "MtfModel"],
        )
        _call_model(model, flags)


def _call_model(model: MtfModel, flags: argparse.Namespace) -> None:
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
        with on_command_line({"export_dir": "--export_dir", "overwrite=True": "`ipu-t5 export --overwrite`"}):
            model.export(flags.export_dir, steps)


def _check_flags(flags: argparse.Namespace) -> None:
    if flags.use_model_api != bool(flags.mode):
        raise UserError("--mode and --use_model_api go together. Without them, gin's run.mode chooses the job.")
    if (flags.checkpoint_mode == "specific") != bool(flags.checkpoint_steps):
        raise UserError("--checkpoint_steps and --checkpoint_mode=specific go together. Give both, or neither.")
    if flags.mode == "finetune" and (flags.checkpoint_mode == "all" or len(flags.checkpoint_steps) > 1):
        raise UserError("--mode=finetune starts from one checkpoint. Give one of --checkpoint_steps, or none.")
    for name in _MODES.get(flags.mode, ()):
        if not getattr(flags, name):
            raise UserError(f"--mode={flags.mode} needs --{name}.")


def _log_command(model_dir: Path, words: Sequence[str]) -> bool:
    """Saves the command line in the run's folder, as the T5 library does. Returns whether it could."""
    if not (model_dir.is_dir() and os.access(model_dir, os.W_OK) and is_first_process()):
        return False
    paths = (model_dir / "commands" / (f"command.{number}" if number else "command") for number in itertools.count())
    path = next(path for path in paths if not path.exists())
    path.parent.mkdir(exist_ok=True)
    path.write_text(shlex.join([PROGRAM, *words]) + "\n", encoding="utf-8")
    return True


def _parser() -> argparse.ArgumentParser:
    description = "Runs the T5 library's commands and gin files on ipu_t5. See docs/migrating.md."
    parser = argparse.ArgumentParser(PROGRAM, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--model_dir", required=True, help="the run's folder, which may be Mesh's")
    add("--gin_file", action="append", default=[], help="a path, or one of the T5 library's names, such as eval.gin")
    add("--gin_param", action="append", default=[], help="a binding, which wins over the files")
    add("--gin_location_prefix", action="append", default=[], help="another folder of gin files")
    add("--module_import", action="append", help="a module that registers Tasks")
    add("--t5_tfds_data_dir", help="for TFDS, and for the built-in Tasks unless IPU_T5_DATA_DIR is set")
    add("--additional_task_cache_dirs", type=_listed, default=[], help="seqio's offline caches, with commas between")
    add("--additional_deprecated_gin_references", action="append", default=[], help="a configurable to skip")
    _add_switch(parser, "skip_all_gin_unknowns", "skips the bindings of configurables that nothing defines")
    _add_switch(parser, "use_model_api", "calls MtfModel, as --mode says")

    add = parser.add_argument_group("with --use_model_api").add_argument
    add("--mode", choices=list(_MODES))
    add("--mixture_or_task", default="wmt_t2t_ende_v003")
    add("--checkpoint_mode", choices=["latest", "all", "specific"], default="latest")
    add("--checkpoint_steps", type=_steps, default=[])
    add("--eval_split", default="validation")
    add("--temperature", type=float, default=0.0)
    numbers = {"train_steps": 1000, "batch_size": 1, "beam_size": 1, "keep_top_k": -1}
    for name, default in {**numbers, "input_sequence_length": 512, "target_sequence_length": 512}.items():
        add(f"--{name}", type=int, default=default)
    for name in ("pretrained_model_dir", "eval_summary_dir", "input_file", "target_file", "output_file", "export_dir"):
        add(f"--{name}")

    add = parser.add_argument_group("accepted and ignored").add_argument
    for name in ("tpu", "tpu_job_name", "tpu_zone", "tpu_topology", "gcp_project", "model_parallelism"):
        add(f"--{name}")
    for name in ("logtostderr", "alsologtostderr", "verbosity"):
        add(f"--{name}", nargs="?")
    return parser


def _add_switch(parser: argparse.ArgumentParser, name: str, help: str) -> None:
    """Adds a boolean flag in absl's three forms: --name, --name=false and --noname."""
    parser.add_argument(f"--{name}", nargs="?", const=True, default=False, type=_boolean, metavar="BOOL", help=help)
    parser.add_argument(f"--no{name}", dest=name, action="store_false", help=argparse.SUPPRESS)


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "t", "1", "false", "f", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} isn't true or false")
    return text.lower() in ("true", "t", "1")


def _listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _steps(text: str) -> list[int]:
    try:
        return list(map(int, _listed(text)))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} isn't a list of steps, such as 1000,2000") from None


if __name__ == "__main__":
    sys.exit(main())
