"""SuperGLUE (Wang et al. 2019), with the prompts and label words that T5 was pretrained on."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

from ipu_t5 import metrics
from ipu_t5.data import postprocessors, prompts
from ipu_t5.data.prompts import Record
from ipu_t5.data.public_datasets import FileLayout, HubFiles, PublicSplit, read_json_lines
from ipu_t5.data.seqio.data_sources import PublicSource, register_public_task

_REPOSITORY = "aps/super_glue"
_FILES = {"train": "train.jsonl", "validation": "val.jsonl", "test": "test.jsonl"}
_BOOLEAN = ("False", "True")
_ENTAILMENT = ("entailment", "not_entailment")
_ACCURACY = [metrics.accuracy]
_CB_METRICS = [metrics.mean_multiclass_f1(3), metrics.accuracy]
# The folder, the prompt's fields, the label words, the metrics, and the published rows of each split.
_FLAT_SETS: Mapping[str, tuple[str, Sequence[str], Sequence[str], Sequence[metrics.Metric], Sequence[int]]] = {
    "boolq": ("BoolQ", ("passage", "question"), _BOOLEAN, _ACCURACY, (9427, 3270, 3245)),
    "cb": ("CB", ("hypothesis", "premise"), ("entailment", "contradiction", "neutral"), _CB_METRICS, (250, 56, 250)),
    "copa": ("COPA", ("choice1", "choice2", "premise", "question"), ("choice1", "choice2"), _ACCURACY, (400, 100, 500)),
    "rte": ("RTE", ("hypothesis", "premise"), _ENTAILMENT, _ACCURACY, (2490, 277, 3000)),
    "wic": ("WiC", ("sentence1", "sentence2", "word"), _BOOLEAN, _ACCURACY, (5428, 638, 1400)),
}

Flatten = Callable[[Any], Iterable[Record]]  # From one line of an official file.


def register() -> None:
    for name, (folder, fields, words, metric_fns, rows) in _FLAT_SETS.items():
        prompt = functools.partial(prompts.glue, benchmark_name=name, label_names=words, feature_names=fields)
        locations = _locations(name, folder, functools.partial(_flat, words), rows)
        register_public_task(_names(name), PublicSource(locations, prompt, words), metric_fns)

    source = PublicSource(_locations("multirc", "MultiRC", _multirc, (27243, 4848, 9693)), prompts.multirc, _BOOLEAN)
    metric_fns = [metrics.multirc_f1_over_all_answers, metrics.mean_group_metric(metrics.all_match)]
    register_public_task(_names("multirc"), source, metric_fns, postprocessors.multirc)

    source = PublicSource(_locations("record", "ReCoRD", _record, (100730, 10000, 10000)), prompts.record)
    published = functools.partial(metrics.squad, tokenizer="ascii")
    register_public_task(_names("record"), source, [metrics.deduplicate_metric(published)], postprocessors.record)

    _register_wsc()
    for name, folder, count in (("axb", "AX-b", 1104), ("axg", "AX-g", 356)):
        read = functools.partial(_read, functools.partial(_flat, _ENTAILMENT))
        layout = FileLayout([f"super_glue/{folder}/{folder}.jsonl"], read)
        location = PublicSplit([layout], HubFiles(_REPOSITORY, f"{name}/test"), count)
        register_public_task(_names(name), PublicSource({"test": location}, _as_rte, _ENTAILMENT), [])


def _register_wsc() -> None:
    locations = _locations("wsc.fixed", "WSC", _wsc, (554, 104, 146))
    true_rows = functools.partial(prompts.wsc_simple, correct_referent_only=True)
    training = PublicSource({"train": locations["train"]}, true_rows)
    held_out = PublicSource({split: locations[split] for split in ("validation", "test")}, prompts.wsc_simple)
    both = PublicSource(locations, prompts.wsc_simple, training_prompt=true_rows)
    register_public_task(["super_glue_wsc_v102_simple_train"], training, [])
    register_public_task(["super_glue_wsc_v102_simple_eval"], held_out, _ACCURACY, postprocessors.wsc_simple)
    register_public_task(["super_glue_wsc"], both, _ACCURACY, postprocessors.wsc_simple)


def _names(name: str) -> list[str]:
    return [f"super_glue_{name}", f"super_glue_{name}_v102"]


def _locations(name: str, folder: str, flatten: Flatten, rows: Sequence[int]) -> dict[str, PublicSplit]:
    read = functools.partial(_read, flatten)
    return {
        split: PublicSplit(
            [FileLayout([f"super_glue/{folder}/{file}"], read)], HubFiles(_REPOSITORY, f"{name}/{split}"), count
        )
        for (split, file), count in zip(_FILES.items(), rows)
    }


def _read(flatten: Flatten, path: Path) -> Iterator[Record]:
    for line in read_json_lines(path):
        yield from flatten(line)


def _label(row: Record, words: Sequence[str]) -> int:
    """A row's class index. The file has a word, an index or a boolean, depending on the set."""
    label = row.get("label", -1)
    if label not in (*words, *range(-1, len(words))):
        raise ValueError(f"the label is {label!r}, not one of {list(words)}")
    return words.index(label) if label in words else int(label)


def _flat(words: Sequence[str], line: Record) -> list[Record]:
    return [{**line, "label": _label(line, words)}]


def _as_rte(x: Record) -> prompts.TextExample:
    if "sentence1" in x:  # AX-b's names.
        x = {**x, "premise": x["sentence1"], "hypothesis": x["sentence2"]}
    return prompts.glue(x, "rte", _ENTAILMENT, ("hypothesis", "premise"))


def _multirc(line: Record) -> Iterator[Record]:
    for question in line["passage"]["questions"]:
        for answer in question["answers"]:
            yield {
                "paragraph": line["passage"]["text"],
                "question": question["question"],
                "answer": answer["text"],
                "label": _label(answer, _BOOLEAN),
                "idx": {"question": question["idx"]},
            }


def _record(line: Record) -> Iterator[Record]:
    text = line["passage"]["text"]
    entities = sorted({text[span["start"] : span["end"] + 1] for span in line["passage"]["entities"]})
    for query in line["qas"]:
        yield {
            "passage": text,
            "query": query["query"],
            "entities": entities,
            "answers": sorted({answer["text"] for answer in query.get("answers", ())}),
            "idx": {"passage": line["idx"], "query": query["idx"]},
        }


def _wsc(line: Record) -> list[Record]:
    """A record as in TFDS's `wsc.fixed`, which T5 read: its spans are spelled as the text has them."""
    text = line["text"]
    spans = dict(line["target"])
    for span in ("span1", "span2"):
        written = spans[f"{span}_text"]
        tidied = written.rstrip(".").replace("\n", " ")
        initial = tidied[0].lower() if text.split()[spans[f"{span}_index"]][0].islower() else tidied[0].upper()
        if written not in text and initial + tidied[1:] in text:
            spans[f"{span}_text"] = initial + tidied[1:]
    return [{"text": text, **spans, "label": _label(line, _BOOLEAN)}]
