"""The manual holds together, and agrees with the source."""

import ast
import json
import re
import runpy
from urllib.parse import urlsplit

import pytest

from tests.conftest import ROOT
from tests.manual.pages import NOTEBOOKS, PAGES, text_of, tokens


def test_the_api_reference_is_up_to_date():
    is_current = text_of("docs/api.md") == runpy.run_path(str(ROOT / "docs" / "write_api.py"))["page"]()
    assert is_current, "docs/api.md is out of date. Run `make api`."


def links(name):
    markdown = text_of(name)
    if name in NOTEBOOKS:
        cells = json.loads(markdown)["cells"]
        markdown = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    inline = (child for token in tokens(markdown) for child in token.children or ())
    targets = (child.attrGet("href") or child.attrGet("src") for child in inline)
    return [link for link in map(urlsplit, filter(None, targets)) if not link.scheme]


def anchors(path):
    """A page's anchors, as GitHub makes them from its headings."""
    parsed = tokens(path.read_text(encoding="utf-8"))
    headings = (text.content for token, text in zip(parsed, parsed[1:]) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES + NOTEBOOKS)
def test_links_lead_somewhere(name):
    dead = []
    for link in links(name):
        target = (ROOT / name).parent / link.path if link.path else ROOT / name
        if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
            dead.append(link.geturl())
    assert dead == []


def test_the_readme_leads_to_every_page_and_notebook():
    assert set(PAGES[1:] + NOTEBOOKS) - {link.path for link in links("README.md")} == set()


def messages():
    """Each string in the source, with "..." for the fields of an f-string."""
    for path in (path for folder in ("ipu_t5", "tasks") for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "..." for part in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_troubleshooting_quotes_real_messages():
    """A message is the text in double quotes in a row's first cell."""
    symptoms = re.findall(r"^\| (.*?) \|", text_of("docs/troubleshooting.md"), re.MULTILINE)
    quotes = re.findall(r'"(.*?)"', "\n".join(symptoms))
    source = "\n".join(messages())
    assert len(quotes) > 15
    assert [quote for quote in quotes if quote not in source] == []


def test_the_architecture_page_names_files_that_exist():
    paths = re.findall(r"`([\w.]+/[\w./]*)`", text_of("docs/architecture.md"))
    assert len(paths) > 50
    assert [path for path in paths if not (ROOT / "ipu_t5" / path).exists() and not (ROOT / path).exists()] == []
