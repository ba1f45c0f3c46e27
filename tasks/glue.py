"""GLUE (Wang et al. 2018), with the prompts and label words that T5 was pretrained on."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple, Sequence

from ipu_t5 import metrics
from ipu_t5.core.errors import UserError
from ipu_t5.data import postprocessors, prompts
from ipu_t5.data.public_files import FileLayout, HubFiles, PublicSplit
from ipu_t5.data.seqio.public_task import PublicSource, register_public_task
from ipu_t5.data.text_files import read_tab_separated


class _Set(NamedTuple):
    folder: str
    fields: Mapping[str, str]  # The prompt's fields, in order, each with its column in the official files.
    label_column: str
    label_words: Sequence[str]  # Empty where the label is a number.
    metrics: Sequence[metrics.Metric]
    rows: Mapping[str, int]  # As published, for each split.


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _rows(train: int, validation: int, test: int) -> dict[str, int]:
    return {"train": train, "validation": validation, "test": test}


_PAIR = _same("sentence1", "sentence2")
_ACCURACY = [metrics.accuracy]
_F1_TOO = [metrics.accuracy, metrics.f1_score_with_invalid]
_CORRELATIONS = [metrics.pearson_corrcoef, metrics.spearman_corrcoef]
_ENTAILMENT = ("entailment", "not_entailment")
_SETS = {
    "cola": _Set(
        "CoLA", _same("sentence"), "label", ("unacceptable", "acceptable"), [metrics.matthews_corrcoef],
        _rows(8551, 1043, 1063),
    ),
    "sst2": _Set("SST-2", _same("sentence"), "label", ("negative", "positive"), _ACCURACY, _rows(67349, 872, 1821)),
    "mrpc": _Set(
        "MRPC", {"sentence1": "#1 String", "sentence2": "#2 String"}, "Quality", ("not_equivalent", "equivalent"),
        _F1_TOO, _rows(3668, 408, 1725),
    ),
    "qqp": _Set(
        "QQP", _same("question1", "question2"), "is_duplicate", ("not_duplicate", "duplicate"), _F1_TOO,
        _rows(363846, 40430, 390965),
    ),
    "stsb": _Set("STS-B", _PAIR, "score", (), _CORRELATIONS, _rows(5749, 1500, 1379)),
    "qnli": _Set("QNLI", _same("question", "sentence"), "label", _ENTAILMENT, _ACCURACY, _rows(104743, 5463, 5463)),
    "rte": _Set("RTE", _PAIR, "label", _ENTAILMENT, _ACCURACY, _rows(2490, 277, 3000)),
    "wnli": _Set("WNLI", _PAIR, "label", _ENTAILMENT[::-1], _ACCURACY, _rows(635, 71, 146)),
    "mnli": _Set(
        "MNLI", {"hypothesis": "sentence2", "premise": "sentence1"}, "gold_label",
        ("entailment", "neutral", "contradiction"), _ACCURACY,
        {"train": 392702, "validation_matched": 9815, "validation_mismatched": 9832, "test_matched": 9796,
         "test_mismatched": 9847},
    ),
}  # fmt: skip
_COLA_COLUMNS = ["source", "label", "mark", "sentence"]
_REPOSITORY = "nyu-mll/glue"


def register() -> None:
    for name, data in _SETS.items():
        if name == "stsb":
            source = PublicSource(_places(name), prompts.stsb)
            register_public_task(_names(name), source, data.metrics, postprocessors.string_to_float)
        elif name != "mnli":
            register_public_task(_names(name), _classes(name, _places(name)), data.metrics)
    _register_mnli()
    held_out = {split: place for split, place in _places("wnli").items() if split != "train"}
    names = ["glue_wnli_simple_eval", "glue_wnli_v002_simple_eval"]
    register_public_task(names, PublicSource(held_out, prompts.wnli_simple), _ACCURACY, postprocessors.wsc_simple)


def _register_mnli() -> None:
    places = _places("mnli")
    register_public_task(["glue_mnli_v002"], _classes("mnli", places), _ACCURACY)
    for genres in ("matched", "mismatched"):
        held_out = {split: places[f"{split}_{genres}"] for split in ("validation", "test")}
        register_public_task(_names(f"mnli_{genres}"), _classes("mnli", held_out), _ACCURACY)
    # So that one name both trains and evaluates. The T5 library's has no plain validation split.
    matched = {split: places[f"{split}_matched"] for split in ("validation", "test")}
    register_public_task(["glue_mnli"], _classes("mnli", {**places, **matched}), _ACCURACY)
    layout = FileLayout(["glue/diagnostic/diagnostic.tsv"], functools.partial(_read, _SETS["mnli"], "test"))
    diagnostic = PublicSplit([layout], HubFiles(_REPOSITORY, "ax/test"), 1104)
    register_public_task(_names("ax"), _classes("mnli", {"test": diagnostic}), [])


def _names(name: str) -> list[str]:
    return [f"glue_{name}", f"glue_{name}_v002"]


def _classes(name: str, places: Mapping[str, PublicSplit]) -> PublicSource:
    words, fields = _SETS[name].label_words, list(_SETS[name].fields)
    prompt = functools.partial(prompts.glue, benchmark_name=name, label_names=words, feature_names=fields)
    return PublicSource(places, prompt, words)


def _places(name: str) -> dict[str, PublicSplit]:
    data, places = _SETS[name], {}
    for split, rows in data.rows.items():
        file = f"glue/{data.folder}/{split.replace('validation', 'dev')}.tsv"
        layout = FileLayout([file], functools.partial(_read, data, split))
        places[split] = PublicSplit([layout], HubFiles(_REPOSITORY, f"{name}/{split}"), rows)
    return places


def _read(data: _Set, split: str, path: Path) -> Iterator[prompts.Record]:
    is_test = split.startswith("test")
    if data.folder == "CoLA" and not is_test:  # The only files without a header.
        header, rows = _COLA_COLUMNS, read_tab_separated(path, fields=len(_COLA_COLUMNS))
    else:
        header, *rows = read_tab_separated(path) or [[]]
    needed = [*data.fields.values(), *([] if is_test else [data.label_column])]
    if not set(needed) <= set(header):
        raise UserError(
            f"{path} doesn't start with {data.folder}'s header line, which names the columns {needed}. "
            "Use the file from GLUE's download."
        )
    for number, cells in enumerate(rows, start=1):
        row = dict(zip(header, cells))
        label = _label(data, row[data.label_column], path, number) if data.label_column in row else -1
        yield {**{field: row[column] for field, column in data.fields.items()}, "label": label}


def _label(data: _Set, cell: str, path: Path, number: int) -> float:
    """Some sets write the class's word, and some its index."""
    words = data.label_words
    if not words:
        return float(cell)
    if cell in words:
        return words.index(cell)
    if cell not in map(str, range(len(words))):
        meanings = ", ".join(f"{index} or {word}" for index, word in enumerate(words))
        raise UserError(f"{path}, row {number}: the label is {cell!r}. {data.folder}'s are {meanings}.")
    return int(cell)
