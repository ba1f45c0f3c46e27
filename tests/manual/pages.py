"""The manual's pages, and what a Markdown parser finds in them."""

import re
import shlex
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.conftest import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
NOTEBOOKS = sorted(f"notebooks/{path.name}" for path in (ROOT / "notebooks").glob("*.ipynb"))

_BINDING = re.compile(r"^([\w./]+ = |include ')", re.MULTILINE)


class Example(NamedTuple):
    """A block of Python or gin, or one command of a shell block."""

    page: str
    line: int
    language: str
    code: str


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def tokens(markdown):
    return MarkdownIt("commonmark").enable("table").parse(markdown)


def examples(page):
    """A page's examples, in order. A block that names no language is gin if it reads like it, and otherwise output."""
    found = []
    for block in (token for token in tokens(text_of(page)) if token.type == "fence"):
        line = block.map[0] + 2
        language = block.info.strip() or ("gin" if _BINDING.search(block.content) else "text")
        if language in ("sh", "bash"):
            found += [Example(page, line + offset, "sh", command) for offset, command in _commands(block.content)]
        elif language not in ("text", "diff", "json"):
            found.append(Example(page, line, language, block.content))
    return found


def _commands(script):
    for match in re.finditer(r"^(?:.*\\\n)*.*$", script, re.MULTILINE):
        command = re.sub(r"\s*\\\n\s*", " ", match[0]).strip()
        if shlex.split(command, comments=True):
            yield script.count("\n", 0, match.start()), command
