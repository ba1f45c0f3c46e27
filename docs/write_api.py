"""Writes docs/api.md from the library's signatures and docstrings. `make api` runs it.

It fails if a public name has no docstring, or has an argument that no docstring explains.
"""

import argparse
import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import docstring_parser

import ipu_t5
from ipu_t5 import metrics
from ipu_t5.cli.arguments import make_parser

PAGE = Path(__file__).with_name("api.md")
WIDTH = 120
INTRODUCTION = """\
# API reference

<!-- `make api` writes this page from the docstrings. Change those, and run it. -->

Every public name, written without its leading `ipu_t5.`, and the [commands](#commands). A default of `...` means that
the argument is left out, which differs from None. A type that has no entry here, such as `BatchSize`, stands for the
values that the argument's meaning lists."""

STABILITY = """\
## What is stable

- The Python names on this page, with their arguments, and the [T5 library's](migrating.md#names) in `compat.t5`.
- The commands and their flags, gin's selectors, and the names of the bundled gin files and the built-in Tasks.
- Stored formats: a release opens and resumes an earlier one's [runs](checkpoints.md#format).

A release may add names and arguments, and may change a default. The [changelog](../CHANGELOG.md) lists each change of
behaviour, with what to do about it. `tests/release/` holds a release's names, flags and runs, and every later release
must pass against them.

Everything else may change: other modules and names, and the wording of messages. That includes the types that a
subclass of `Estimator` or `Objective` is handed, such as `Workload` and `Batch`."""

# The public modules, each with its public names. None means its `__all__`.
MODULES = {
    "compat": None,
    "data.tables": ("Options",),
    "data.vocabularies": ("ModelsOwnVocabulary",),
    "metrics": [name for name in metrics.__all__ if name not in ("Metric", "as_metrics", "metric_name")],
    "schedules": ("Noam", "TruncatedRsqrt", "LinearWarmup", "LinearDecay", "LinearDecayRate"),
    "trainer": None,
}

# The classes whose methods users call or override, each with those methods. None means all without an underscore.
METHODS = {
    "Model": None,
    "TextModel": ("predict", "stream", "score"),
    "Callback": None,
    "TrainingRun": None,
    "Objective": ("prepare", "rows_per_row"),
    "Estimator": None,
    "IPUConfig": ("from_pretrained", "from_dict", "save_pretrained", "as_given", "batch_size_factor"),
    "trainer.IPUConfig": ("update", "update_from_string"),
    "trainer.IPUTrainer": (
        "train",
        "evaluate",
        "predict",
        "save_model",
        "log_metrics",
        "save_metrics",
        "create_model_card",
    ),
    "trainer.IPUSeq2SeqTrainer": ("evaluate", "predict"),
}

# Their arguments are Transformers' and optimum-graphcore's, so only those that differ need explaining.
FOLLOWING_TRANSFORMERS = ("trainer.IPU",)


class Entry(NamedTuple):
    """A public module, class, function or property, and the module or class that it belongs to."""

    name: str
    thing: object
    owner: object = None


def page():
    sections = top_level()
    entries = [each for section in sections for each in with_members(section)]
    if problems := [problem for entry in entries for problem in undocumented(entry)]:
        raise SystemExit("Add these to the docstrings, and run `make api` again:\n" + "\n".join(problems))
    contents = wrapped(", ".join(f"[`{each.name}`](#{each.name.lower().replace('.', '')})" for each in sections))
    parts = [part for entry in entries for part in markdown(entry)]
    return "\n\n".join([INTRODUCTION, contents, STABILITY, *parts, *commands()]) + "\n"


def top_level():
    """`Model`, the package's other names, and then the modules."""
    names = sorted(set(ipu_t5.__all__) - set(MODULES), key=lambda name: (name != "Model", name.lower()))
    entries = [Entry(name, getattr(ipu_t5, name)) for name in names]
    for name, members in MODULES.items():
        module = importlib.import_module(f"ipu_t5.{name}")
        if "." in name:  # An internal module, of which only these names are public.
            entries += [Entry(f"{name}.{member}", getattr(module, member)) for member in members]
        else:
            entries.append(Entry(name, module))
    return entries


def with_members(entry):
    yield entry
    if inspect.ismodule(entry.thing):
        names = MODULES[entry.name] or entry.thing.__all__
        members = {name: getattr(entry.thing, name) for name in names}
    elif entry.name in METHODS:
        names = METHODS[entry.name] or [name for name in vars(entry.thing) if not name.startswith("_")]
        members = {name: inspect.getattr_static(entry.thing, name) for name in names}
    else:
        return
    for name, value in members.items():
        member = getattr(value, "__func__", value)  # Of a class method.
        if inspect.isfunction(member) or inspect.isclass(member) or isinstance(member, property):
            yield from with_members(Entry(f"{entry.name}.{name}", member, entry.thing))


def undocumented(entry):
    """What an entry's docstrings lack. An argument is explained under `Args:`, or named in backticks.

    The backticks may be in its class's or module's docstring, for an argument that all the members take.
    """
    if not docstring(entry.thing):
        yield f"{entry.name} has no docstring."
    elif not entry.name.startswith(FOLLOWING_TRANSFORMERS):
        prose = docstring(entry.thing) + docstring(entry.owner)
        names = [each.name for each in parameters(entry.thing)]
        if missing := [name for name in names if name not in meanings(entry.thing) and f"`{name}`" not in prose]:
            yield f"{entry.name} doesn't explain {', '.join(missing)}."


def markdown(entry):
    yield f"{'###' if entry.owner else '##'} `{entry.name}`"
    if is_arguments_class(entry.thing):
        yield from description(entry.thing)
        yield from training_arguments(entry.thing)
        return
    if isinstance(entry.thing, property):
        yield f"```text\n{entry.name}: {annotation(inspect.signature(entry.thing.fget).return_annotation)}\n```"
    elif inspect.isfunction(entry.thing) or parameters(entry.thing):
        yield signature(entry.name, entry.thing)
    yield from description(entry.thing)


def docstring(thing):
    text = inspect.cleandoc(thing.__doc__ or "") if thing else ""
    is_made_up = inspect.isclass(thing) and text.startswith(f"{thing.__name__}(")  # As dataclasses do.
    return "" if is_made_up else text


def parsed(thing):
    return docstring_parser.parse(docstring(thing), docstring_parser.DocstringStyle.GOOGLE)


def meanings(thing):
    """What `Args:` says of each argument. A class takes those of its bases that it doesn't explain itself."""
    bases = reversed(thing.__mro__[1:]) if inspect.isclass(thing) else []
    sources = [*(base for base in bases if base.__module__.startswith("ipu_t5.")), thing]
    return {each.arg_name.lstrip("*"): each.description for source in sources for each in parsed(source).params}


def parameters(thing):
    """Those of a function, or of a class's own constructor."""
    if inspect.isfunction(thing):
        function = thing
    elif inspect.isclass(thing) and hasattr(thing, "_fields"):
        function = thing.__new__
    elif inspect.isclass(thing) and "__init__" in vars(thing) and thing is not ipu_t5.TextModel:  # `load` makes it.
        function = thing.__init__
    else:
        return []
    return [
        each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls", "_cls")
    ]


def signature(name, thing):
    """On one line if it fits, and otherwise with a line for each argument."""
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    factories = {field.name: field.default_factory for field in fields if callable(field.default_factory)}
    written, is_after_star = [], False
    for each in parameters(thing):
        if each.kind is each.KEYWORD_ONLY and not is_after_star:
            written.append("*")
        is_after_star = each.kind in (each.VAR_POSITIONAL, each.KEYWORD_ONLY)
        text = starred(each) if each.annotation is each.empty else f"{starred(each)}: {annotation(each.annotation)}"
        default = factories[each.name]() if each.name in factories else each.default
        written.append(text if default is each.empty else f"{text} = {default!r}")
    returns = f" -> {annotation(inspect.signature(thing).return_annotation)}" if inspect.isfunction(thing) else ""
    text = f"{name}({', '.join(written)}){returns}"
    if len(text) > WIDTH:
        text = "\n".join([f"{name}(", *(f"    {each}," for each in written), f"){returns}"])
    return f"```text\n{text}\n```"


def starred(parameter):
    stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
    return stars.get(parameter.kind, "") + parameter.name


def annotation(value):
    """As the source has it. The modules postpone their annotations, so every Python gives the same text."""
    return getattr(value, "__forward_arg__", value)  # A NamedTuple wraps its own.


def description(thing):
    yield from (wrapped(escaped(paragraph)) for paragraph in re.split(r"\n\s*\n", parsed(thing).description.strip()))
    known = meanings(thing)
    if rows := [(f"`{starred(each)}`", known[each.name]) for each in parameters(thing) if each.name in known]:
        yield table(("Argument", "Meaning"), rows)
    # The parser would take "x: y" for a type.
    if returns := re.search(r"^Returns:\n((?: .*\n?)+)", docstring(thing), re.MULTILINE):
        yield wrapped(f"**Returns.** {escaped(returns[1])}")


def is_arguments_class(thing):
    return inspect.isclass(thing) and thing.__name__.endswith("TrainingArguments")


def training_arguments(kind):
    """The supported fields that `kind` adds, with the help of their flags. docs/trainer.md lists the others."""
    groups = ("SupportedArguments", "IPUTrainingArguments")
    groups = ("GenerationArguments",) if "Seq2Seq" in kind.__name__ else groups
    added = {name for base in kind.__mro__ if base.__name__ in groups for name in base.__annotations__}
    fields = [field for field in dataclasses.fields(kind) if field.name in added]
    helped = [field for field in fields if "help" in field.metadata]
    rows = [(f"`{field.name}`", f"`{field.default!r}`", field.metadata["help"]) for field in helped]
    if rows:
        yield table(("Argument", "Default", "Meaning"), rows)
    if others := [f"`{field.name}={field.default!r}`" for field in fields if field not in helped]:
        yield wrapped(f"These mean what they do in those libraries: {', '.join(others)}.")


def commands():
    (group,) = (action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    yield "## Commands"
    yield "[The command line and gin](configuration.md) says how flags, gin files and a run's saved settings combine."
    yield table(("`ipu-t5`", "Does"), [(f"`{name}`", command.description) for name, command in group.choices.items()])
    takers = {}
    for name, command in group.choices.items():
        for action in (action for action in command._actions if action.dest != "help"):
            flag = action.option_strings[-1] if action.option_strings else f"<{action.dest}>"
            choices = f" ({', '.join(map(str, action.choices))})" if action.choices else ""
            takers.setdefault((flag, f"{action.help}{choices}"), []).append(name)
    shared = {}  # By the commands that take them, and then by meaning.
    for (flag, meaning), names in takers.items():
        shared.setdefault(", ".join(names), {}).setdefault(meaning, []).append(f"`{flag}`")
    rows = [
        ("" if row else names, ", ".join(flags), meaning)
        for names, own in shared.items()
        for row, (meaning, flags) in enumerate(own.items())
    ]
    yield table(("Commands", "Flag", "Meaning"), rows)


def table(head, rows):
    lines = ["| " + " | ".join(escaped(cell).replace("|", r"\|") for cell in row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def escaped(text):
    """On one line, with nothing but code spans left for Markdown to interpret."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(part if part.startswith("`") else re.sub(r"([<*])", r"\\\1", part) for part in parts)


def wrapped(text):
    return textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
