"""Wrote `interface.json`, from the release's code. See the README."""

import argparse
import inspect
import json
import re
from pathlib import Path

import gin
from names import find, signature

import ipu_t5
from ipu_t5 import metrics, tasks, trainer
from ipu_t5.cli.arguments import make_parser
from ipu_t5.compat import command
from ipu_t5.compat.mesh import bundled_gin_files
from ipu_t5.data.backend import seqio

RELEASE = Path(ipu_t5.__file__).parent.parent
SCHEDULES = ["Noam", "TruncatedRsqrt", "LinearWarmup", "LinearDecay", "LinearDecayRate"]
TRAINER_METHODS = ["train", "evaluate", "predict", "save_model", "log_metrics", "save_metrics", "create_model_card"]
VALUES = {
    "checkpoint_steps": ["1", "1,2", "best", "all", "follow"],
    "checkpoint_step": ["1", "best"],
    "share_or_count": ["1", "0.5"],
    "float": ["0.5"],
    "_steps": ["1,2"],
    "_boolean": ["true"],
}


def documented_names():
    yield from (f"ipu_t5.{name}" for name in re.findall(r"^###? `([\w.]+)`", page("api"), re.MULTILINE))
    yield from (f"ipu_t5.trainer.{name}" for name in trainer.__all__)
    yield from (
        f"ipu_t5.trainer.{kind}.{name}" for kind in ("IPUTrainer", "IPUSeq2SeqTrainer") for name in TRAINER_METHODS
    )
    yield from (f"ipu_t5.schedules.{name}" for name in SCHEDULES)
    yield from (f"ipu_t5.metrics.{name}" for name in metrics._BY_NAME)
    yield from ("ipu_t5.tasks", "ipu_t5.data.tables.Options", "ipu_t5.data.vocabularies.ModelsOwnVocabulary")
    yield from ("ipu_t5.compat.t5.data.tasks", "ipu_t5.compat.t5.data.mixtures")
    for module, listed in re.findall(r"^\| `(t5[\w.]*)`(?:, for \w+)? \| (.*)", page("migrating"), re.MULTILINE):
        for before, choices, after in re.findall(r"`(\w*)(?:\{([\w,]+)\})?(\w*)`", listed):
            yield from (f"ipu_t5.compat.{module}.{before}{choice}{after}" for choice in choices.split(","))
    for model in ("ipu_t5.compat.t5.models.MtfModel", "ipu_t5.compat.t5.models.HfPyTorchModel"):
        methods = inspect.getmembers(find(model), inspect.isfunction)
        yield from (f"{model}.{name}" for name, _ in methods if not name.startswith("_"))


def page(name):
    return (RELEASE / "docs" / f"{name}.md").read_text(encoding="utf-8")


def arguments(thing):
    """Such as "a b? * c?": `?` marks those that may be left out, and those after `*` need their names."""
    if not getattr(thing, "__module__", "").startswith("ipu_t5") or not (found := signature(thing)):
        return None
    words = {kind: [] for kind in (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)}
    for name, parameter in found.parameters.items():
        if parameter.kind in words and not name.startswith("_"):
            words[parameter.kind].append(name if parameter.default is parameter.empty else f"{name}?")
    positional, named = words.values()
    return " ".join([*positional, "*", *named] if named else positional)


def flags(parser):
    """Words that use each flag, with each form of value that it takes."""
    for action in parser._actions:
        values = action.choices or VALUES.get(getattr(action.type, "__name__", None), ["1"])
        if not action.option_strings:
            yield "1"
        elif action.dest != "help":
            name = action.option_strings[-1]
            yield from [name] if action.nargs == 0 else (f"{name}={value}" for value in values)


def main():
    (group,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    commands = {f"ipu-t5 {name}": parser for name, parser in group.choices.items()}
    selectors = [name[len("ipu_t5.") :] for name, _ in gin.config._REGISTRY.items() if name.startswith("ipu_t5.")]
    tasks.register()
    interface = {
        "tasks": " ".join(sorted({*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()})),
        "metrics": " ".join(metrics._BY_NAME),
        "configurables": " ".join(sorted(selectors)),
        "gin_files": " ".join(sorted(f"{path.parent.name}/{path.name}" for path in RELEASE.glob("gin/*/*.gin"))),
        "mesh_gin_files": " ".join(bundled_gin_files.FILES),
        "commands": {
            name: " ".join(flags(parser)) for name, parser in {**commands, command.PROGRAM: command._parser()}.items()
        },
        # Reading DEFAULT_SPM_PATH downloads a vocabulary.
        "names": {name: arguments(find(name)) for name in documented_names() if "DEFAULT_SPM" not in name},
    }
    Path(__file__).with_name("interface.json").write_text(json.dumps(interface, indent=1) + "\n")


if __name__ == "__main__":
    main()
