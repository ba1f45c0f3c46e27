"""Reads what a run has written, with other people's parsers."""

import html.parser
import json
from pathlib import Path

import ipu_t5
from tests import tiny

MARKUP = "<img src=x onerror=alert(1)> $\\frac{$ | `a` *b* [c](d) {{ 7*7 }} &amp; </td>"


def lines(folder, kind):
    entries = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["kind"] == kind]


def tensorboard(folder):
    """What TensorBoard's own reader makes of a folder. Call `Reload` to have it read on."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}, purge_orphaned_data=True).Reload()


def scalars(board, tag):
    return [(event.step, event.tensor_proto.float_val[0]) for event in board.Tensors(tag)]


def labelled_task(name="labels", labels=("cat", "dog"), **options):
    """Each input begins with its label."""
    rows = [(f"{labels[index % 2]} {text}", labels[index % 2]) for index, (text, _) in enumerate(tiny.pairs(76))]
    return ipu_t5.add_task(name, {"train": rows[12:], "validation": rows[:12]}, **options).name


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.tables, self._cell = [], [], [], None
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table":
            self.tables.append((dict(attributes).get("class") or "", []))
        elif tag == "tr":
            self.tables[-1][1].append([])
        elif tag in ("td", "th"):
            self._cell = ""

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.tables[-1][1][-1].append(self._cell)
            self._cell = None

    def handle_data(self, data):
        self.texts.append(data)
        if self._cell is not None:
            self._cell += data

    def table(self, kind):
        return next(rows for classes, rows in self.tables if kind in classes.split())


def read(path):
    return Page(Path(path).read_text(encoding="utf-8"))
