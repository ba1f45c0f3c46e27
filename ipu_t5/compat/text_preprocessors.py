"""The T5 library's text preprocessors: `data/prompts.py`, applied to TensorFlow's datasets.

A prompt is called once, on markers, and its result is the template that each example fills. That keeps Python out of
the pipeline, where it would be slow, and could deadlock an iterator that the user leaves half read.
"""

from __future__ import annotations

import re
from typing import Any, Mapping, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.data import prompts

Features = Mapping[str, Any]

_MARK = "\ue000"  # From Unicode's private area, so that no prompt rewrites it.


@seqio.map_over_dataset
def translate(x: Features, source_language: str, target_language: str) -> Features:
    markers = _markers([source_language, target_language])
    return _filled(prompts.translate(markers, source_language, target_language), x)


@seqio.map_over_dataset
def summarize(x: Features, article_key: str, summary_key: str) -> Features:
    return _filled(prompts.summarize(_markers([article_key, summary_key]), article_key, summary_key), x)


@seqio.map_over_dataset
def glue(
    x: Features,
    benchmark_name: str,
    label_names: Sequence[str],
    feature_names: Sequence[str] | None = None,
    id_key: str | None = "idx",
) -> Features:
    names = feature_names or sorted(set(x) - {"label", "idx"})
    template = prompts.glue({**_markers(names), "label": -1}, benchmark_name, label_names, names)
    example = {**_filled(template, x), "targets": tf.gather([prompts.UNLABELLED, *label_names], x["label"] + 1)}
    if benchmark_name != "multirc":
        return {**example, "idx": x[id_key]} if id_key else example
    places = {f"idx/{part}": index for part, index in x["idx"].items()}
    return {**example, **places, "inputs": _rewritten(example["inputs"], prompts.MULTIRC_MARKUP)}


@seqio.map_over_dataset
def squad(x: Features, include_context: bool = True) -> Features:
    spaced = {name: _rewritten(x[name], prompts.SQUAD_SPACING) for name in ("question", "context")}
    answers = _rewritten(x["answers"]["text"], prompts.SQUAD_SPACING)
    template = prompts.squad({**_markers(list(spaced)), "answers": {"text": [""]}}, include_context)["inputs"]
    inputs = _rewritten(_fill(template, spaced), [prompts.SINGLE_SPACES])
    return {"inputs": inputs, "targets": answers[0], "id": x["id"], **spaced, "answers": answers}


@seqio.map_over_dataset
def parse_tsv(
    line: tf.Tensor,
    field_names: Sequence[str] | None = None,
    field_delim: str = "\t",
    field_columns: Sequence[int] | None = None,
) -> Features:
    names = field_names or ["inputs", "targets"]
    return dict(zip(names, _cells(line, len(names), field_delim, use_quote_delim=False, select_cols=field_columns)))


@seqio.map_over_dataset
def preprocess_tsv(
    line: tf.Tensor,
    field_delim: str = "\t",
    num_fields: int = 2,
    inputs_format: str = "{0}",
    targets_format: str = "{1}",
    field_names: Sequence[str] | None = None,
    use_quote_delim: bool = False,
) -> Features:
    """Fills the two formats from a line. A format names a field as in "{0}", or by `field_names`.

    Other braces are text.
    """
    names = field_names or [str(position) for position in range(num_fields)]
    cells = dict(zip(names, _cells(line, len(names), field_delim, use_quote_delim=use_quote_delim)))

    def marker(match: re.Match[str]) -> str:
        if match[1] not in cells and (field_names or match[1].isdecimal()):
            raise UserError(f"preprocess_tsv has no field {match[0]}. Use one of {list(names)}.")
        return _markers([match[1]])[match[1]] if match[1] in cells else match[0]

    formats = {"inputs": inputs_format, "targets": targets_format}
    return _filled({name: re.sub(r"\{(\w+)\}", marker, text) for name, text in formats.items()}, cells)


def _cells(line: tf.Tensor, count: int, separator: str, **options: Any) -> Sequence[tf.Tensor]:
    return tf.io.decode_csv(line, [""] * count, separator, **options)


def _markers(names: Sequence[str]) -> dict[str, str]:
    return {name: f"{_MARK}{name}{_MARK}" for name in names}


def _filled(templates: Mapping[str, str], x: Features) -> dict[str, Any]:
    return {name: _fill(template, x) for name, template in templates.items()}


def _fill(template: str, x: Features) -> tf.Tensor:
    return tf.strings.join([x[part] if index % 2 else part for index, part in enumerate(template.split(_MARK))])


def _rewritten(text: tf.Tensor, rewrites: Sequence[tuple[str, str]]) -> tf.Tensor:
    for pattern, replacement in rewrites:
        text = tf.strings.regex_replace(text, pattern, replacement)
    return text
