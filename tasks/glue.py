"""GLUE (Wang et al. 2018), with the prompts and label words that T5 was pretrained on."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Iterator, Mapping, NamedTuple, Sequence

from ipu_t5 import metrics
from ipu_t5.core.errors import UserError
from ipu_t5.data import postprocessors, prompts
from ipu_t5.data.public_datasets import FileLayout, HubFiles, PublicSplit
from ipu_t5.data.seqio.data_sources import PublicSource, register_public_task
from ipu_t5.data.text_files import read_tab_separated


class _Benchmark(NamedTuple):
    """One of GLUE's data sets."""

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
_WITH_F1 = [metrics.accuracy, metrics.f1_score_with_invalid]
_CORRELATIONS = [metrics.pearson_corrcoef, metrics.spearman_corrcoef]
_ENTAILMENT = ("entailment", "not_entailment")
_BENCHMARKS = {
    "cola": _Benchmark(
        "CoLA", _same("sentence"), "label", ("unacceptable", "acceptable"), [metrics.matthews_corrcoef],
        _rows(8551, 1043, 1063),
    ),
    "sst2": _Benchmark(
        "SST-2", _same("sentence"), "label", ("negative", "positive"), _ACCURACY, _rows(67349, 872, 1821),
    ),
    "mrpc": _Benchmark(
        "MRPC", {"sentence1": "#1 String", "sentence2": "#2 String"}, "Quality", ("not_equivalent", "equivalent"),
        _WITH_F1, _rows(3668, 408, 1725),
    ),
    "qqp": _Benchmark(
        "QQP", _same("question1", "question2"), "is_duplicate", ("not_duplicate", "duplicate"), _WITH_F1,
        _rows(363846, 40430, 390965),
    ),
    "stsb": _Benchmark("STS-B", _PAIR, "score", (), _CORRELATIONS, _rows(5749, 1500, 1379)),
    "qnli": _Benchmark(
        "QNLI", _same("question", "sentence"), "label", _ENTAILMENT, _ACCURACY, _rows(104743, 5463, 5463),
    ),
    "rte": _Benchmark("RTE", _PAIR, "label", _ENTAILMENT, _ACCURACY, _rows(2490, 277, 3000)),
    "wnli": _Benchmark("WNLI", _PAIR, "label", _ENTAILMENT[::-1], _ACCURACY, _rows(635, 71, 146)),
    "mnli": _Benchmark(
        "MNLI", {"hypothesis": "sentence2", "premise": "sentence1"}, "gold_label",
        ("entailment", "neutral", "contradiction"), _ACCURACY,
        {"train": 392702, "validation_matched": 9815, "validation_mismatched": 9832, "test_matched": 9796,
         "test_mismatched": 9847},
    ),
}  # fmt: skip
_COLA_COLUMNS = ["source", "label", "mark", "sentence"]
_REPOSITORY = "nyu-mll/glue"


def register() -> None:
    for name, benchmark in _BENCHMARKS.items():
        if name == "stsb":
            source = PublicSource(_locations(name), prompts.stsb)
            register_public_task(_names(name), source, benchmark.metrics, postprocessors.string_to_float)
        elif name != "mnli":
            register_public_task(_names(name), _classification_source(name, _locations(name)), benchmark.metrics)
    _register_mnli()
    held_out = {split: location for split, location in _locations("wnli").items() if split != "train"}
    names = ["glue_wnli_simple_eval", "glue_wnli_v002_simple_eval"]
    register_public_task(names, PublicSource(held_out, prompts.wnli_simple), _ACCURACY, postprocessors.wsc_simple)


def _register_mnli() -> None:
    locations = _locations("mnli")
    register_public_task(["glue_mnli_v002"], _classification_source("mnli", locations), _ACCURACY)
    for genres in ("matched", "mismatched"):
        held_out = {split: locations[f"{split}_{genres}"] for split in ("validation", "test")}
        register_public_task(_names(f"mnli_{genres}"), _classification_source("mnli", held_out), _ACCURACY)
    # So that one name both trains and evaluates. The T5 library's has no plain validation split.
    matched = {split: locations[f"{split}_matched"] for split in ("validation", "test")}
    register_public_task(["glue_mnli"], _classification_source("mnli", {**locations, **matched}), _ACCURACY)
    layout = FileLayout(["glue/diagnostic/diagnostic.tsv"], functools.partial(_read, _BENCHMARKS["mnli"], "test"))
    diagnostic = PublicSplit([layout], HubFiles(_REPOSITORY, "ax/test"), 1104)
    register_public_task(_names("ax"), _classification_source("mnli", {"test": diagnostic}), [])


def _names(name: str) -> list[str]:
    return [f"glue_{name}", f"glue_{name}_v002"]


def _classification_source(name: str, locations: Mapping[str, PublicSplit]) -> PublicSource:
    words = _BENCHMARKS[name].label_words
    fields = list(_BENCHMARKS[name].fields)
    prompt = functools.partial(prompts.glue, benchmark_name=name, label_names=words, feature_names=fields)
    return PublicSource(locations, prompt, words)


def _locations(name: str) -> dict[str, PublicSplit]:
    benchmark = _BENCHMARKS[name]
    locations = {}
    for split, rows in benchmark.rows.items():
        file = f"glue/{benchmark.folder}/{split.replace('validation', 'dev')}.tsv"
        layout = FileLayout([file], functools.partial(_read, benchmark, split))
        locations[split] = PublicSplit([layout], HubFiles(_REPOSITORY, f"{name}/{split}"), rows)
    return locations


def _read(benchmark: _Benchmark, split: str, path: Path) -> Iterator[prompts.Record]:
    is_test = split.startswith("test")
    if benchmark.folder == "CoLA" and not is_test:  # The only files without a header.
        header = _COLA_COLUMNS
        rows = read_tab_separated(path, fields=len(_COLA_COLUMNS))
    else:
        header, *rows = read_tab_separated(path) or [[]]
    needed = [*benchmark.fields.values(), *([] if is_test else [benchmark.label_column])]
    if not set(needed) <= set(header):
        raise UserError(
            f"{path} doesn't start with {benchmark.folder}'s header line, which names the columns {needed}. "
            "Use the file from GLUE's download."
        )
    for number, cells in enumerate(rows, start=1):
        row = dict(zip(header, cells))
        label = _label(benchmark, row[benchmark.label_column], path, number) if benchmark.label_column in row else -1
        yield {**{field: row[column] for field, column in benchmark.fields.items()}, "label": label}


def _label(benchmark: _Benchmark, cell: str, path: Path, number: int) -> float:
    """The class index or score in a cell. Some sets write the class's word, and some its index."""
    words = benchmark.label_words
    if not words:
        return float(cell)
    if cell in words:
        return words.index(cell)
    if cell not in map(str, range(len(words))):
        meanings = ", ".join(f"{index} or {word}" for index, word in enumerate(words))
        raise UserError(f"{path}, row {number}: the label is {cell!r}. {benchmark.folder}'s are {meanings}.")
    return int(cell)
