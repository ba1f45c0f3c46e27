"""Writes docs/api.md from the library's signatures and docstrings. `make api` runs it."""

import argparse
import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import docstring_parser

import ipu_t5
from ipu_t5.cli.arguments import make_parser

PAGE = Path(__file__).with_name("api.md")
WIDTH = 120
INTRODUCTION = """\
# API reference

<!-- `make api` writes this page from the docstrings. Change those, and run it. -->

Every name in `ipu_t5`, and the [commands](#commands). [Tasks](tasks.md#metrics) lists the metrics,
[Training](training.md#schedules) the schedules, and [IPUTrainer](trainer.md) covers `ipu_t5.trainer`."""

# Of the other classes, the methods are for the library to call.
WITH_METHODS = ("Model", "Callback", "TrainingRun", "IPUConfig")


def page():
    names = sorted(ipu_t5.__all__, key=lambda name: (name != "Model", name.lower()))
    contents = wrapped(", ".join(f"[`{name}`](#{name.lower()})" for name in names))
    entries = [part for name in names for part in entry(name, getattr(ipu_t5, name), "##")]
    return "\n\n".join([INTRODUCTION, contents, *entries, *commands()]) + "\n"


def entry(name, thing, level):
    yield f"{level} `{name}`"
    if inspect.isfunction(thing) or (inspect.isclass(thing) and has_own_arguments(thing)):
        yield signature(name, thing)
    yield from description(thing)
    if inspect.ismodule(thing):
        members = {each: getattr(thing, each) for each in thing.__all__}
    else:
        members = vars(thing) if name in WITH_METHODS else {}
    for member, value in members.items():
        function = getattr(value, "__func__", value)
        if inspect.isfunction(function) and function.__doc__ and not member.startswith("_"):
            yield from entry(f"{name}.{member}", function, "###")


def has_own_arguments(kind):
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields") or "__init__" in vars(kind)


def signature(name, thing):
    """Without annotations, which are long, and which Pythons print differently."""
    function = (thing.__new__ if hasattr(thing, "_fields") else thing.__init__) if inspect.isclass(thing) else thing
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    factories = {field.name: field.default_factory for field in fields if callable(field.default_factory)}
    plain = [
        each.replace(annotation=each.empty, default=Made(factories[key]) if key in factories else each.default)
        for key, each in inspect.signature(function).parameters.items()
        if key not in ("self", "cls", "_cls")
    ]
    return wrapped(f"`{name}{inspect.Signature(plain)}`")


class Made:
    """A default that a dataclass makes afresh each time."""

    def __init__(self, factory):
        self._factory = factory

    def __repr__(self):
        value = self._factory()
        return f"{type(value).__name__}()" if dataclasses.is_dataclass(value) else repr(value)


def description(thing):
    text = inspect.cleandoc(thing.__doc__ or "")
    if not text or text.startswith(f"{thing.__name__}("):  # The latter is what dataclasses make up.
        return
    parsed = docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)
    yield from (wrapped(escaped(paragraph)) for paragraph in re.split(r"\n\s*\n", parsed.description.strip()))
    if parsed.params:
        yield table(("Name", "Meaning"), [(f"`{each.arg_name}`", each.description) for each in parsed.params])
    if returns := re.search(r"^Returns:\n((?: .*\n?)+)", text, re.MULTILINE):  # The parser takes "x: y" for a type.
        yield wrapped(f"**Returns.** {escaped(returns[1])}")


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
