"""Registering seqio Tasks over a user's own files or lists."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from ipu_t5.core.checks import PathLike, check_choice, check_float, local_path
from ipu_t5.core.errors import UserError
from ipu_t5.data.tables import Column, Options, Source
from ipu_t5.data.user_splits import UserSplits
from ipu_t5.metrics import Metric, as_metrics
from ipu_t5.tokenizers.normalization import comparable_text

if TYPE_CHECKING:
    from ipu_t5.core.tensorflow import seqio

_OBJECTIVES = ("span_corruption", "prefix_lm", "iid_denoising")


def add_task(
    name: str,
    splits: Mapping[str, Source],
    *,
    inputs: Column | None = None,
    targets: Column | None = None,
    metrics: Sequence[str | Metric] | str | Metric = ("accuracy",),
    validation_size: float | None = None,
    seed: int = 0,
    **options: Any,
) -> seqio.Task:
    """Registers a `seqio.Task`, replacing any of that name, and returns it. Files are read when first needed.

    Args:
        name: The name to give to `Model.train` and `Model.eval`.
        splits: Such as {"train": source, "validation": source}. A source is a file (TSV, CSV, JSON Lines, JSON,
            Parquet or xlsx, perhaps gzipped), a glob or a list of files; line-aligned files as {"inputs": file,
            "targets": file}; a list of pairs or dicts; a pandas frame; or a Hugging Face dataset.
        inputs: A column's name, its position from 0, or a template such as "summarize: {article}". A source with
            two columns, or with columns named inputs and targets, needs neither this nor `targets`.
        targets: The column or template of the text to write, in the same forms as `inputs`.
        metrics: Names from `ipu_t5.metrics`, or seqio metric functions.
        validation_size: Moves this share, or this number, of the "train" rows into a "validation" split.
        seed: Chooses the rows that `validation_size` moves.
        **options: For what a file leaves in doubt: `format`, `encoding`, `separator`, `quoting`, `header`,
            `pattern`, `sheet` and `missing`. See `ipu_t5.data.tables.Options`.
    """
    if not isinstance(name, str) or not isinstance(splits, Mapping) or not splits:
        raise UserError("add_task takes a name and a dict of splits, as in add_task('mine', {'train': 'train.tsv'}).")
    metric_functions = as_metrics(metrics)
    columns = {"inputs": inputs, "targets": targets}
    user_splits = UserSplits(name, splits, columns, Options.from_keywords(**options), validation_size, seed)

    from ipu_t5.data.seqio.text_task import UserSource, register_text_task  # Loads seqio.

    return register_text_task(name, UserSource(user_splits), metric_functions, comparable_text)


def add_unsupervised_task(
    name: str,
    splits: Mapping[str, PathLike | Sequence[PathLike]],
    *,
    objective: str = "span_corruption",
    noise_density: float | None = None,
    mean_noise_span_length: float | None = None,
    validation_fraction: float = 0.0,
) -> seqio.Task:
    """Registers a `seqio.Task` over plain text, replacing any of that name, and returns it. Its metric is `loss`.

    Args:
        name: The name to give to `Model.train` and `Model.eval`.
        splits: Such as {"train": "books/"}. Each is a UTF-8 file, a glob, a folder of .txt files, or a list of those.
        objective: "span_corruption", "prefix_lm" or "iid_denoising".
        noise_density: The share of the tokens that the model must write. None means 0.15, or 0.5 for "prefix_lm".
        mean_noise_span_length: The mean length of a hidden span, in tokens, for "span_corruption". None means 3.
        validation_fraction: Holds out this share of the training text as the validation split.
    """
    if not isinstance(name, str) or not isinstance(splits, Mapping) or not splits:
        raise UserError(
            "add_unsupervised_task takes a name and a dict of splits, "
            "as in add_unsupervised_task('mine', {'train': 'books/*.txt'})."
        )
    noise = _noise_settings(check_choice("objective", objective, _OBJECTIVES), noise_density, mean_noise_span_length)
    fraction = check_float("validation_fraction", validation_fraction, below=1)
    if fraction and ("validation" in splits or "train" not in splits):
        raise UserError("validation_fraction makes 'validation' out of 'train'. Give a 'train' split, but not both.")
    paths = {
        split: [local_path(path).absolute() for path in (given if isinstance(given, (list, tuple)) else [given])]
        for split, given in splits.items()
    }

    from ipu_t5.data.seqio.denoising import OBJECTIVE_PREPROCESSORS  # These load seqio.
    from ipu_t5.data.seqio.text_task import CorpusSource, register_corpus_task

    source = CorpusSource(paths, paths.__getitem__, fraction)
    task = register_corpus_task(name, source, functools.partial(OBJECTIVE_PREPROCESSORS[objective], **noise))
    settings = {
        "objective": objective,
        "noise_density": noise_density,
        "mean_noise_span_length": mean_noise_span_length,
    }
    # The call that makes this Task again, for the run's record.
    task.recipe = "add_unsupervised_task", {"name": name, "splits": paths, **settings, "validation_fraction": fraction}
    return task


def _noise_settings(objective: str, density: float | None, span_length: float | None) -> dict[str, float]:
    settings = {}
    if density is not None:
        settings["noise_density"] = check_float("noise_density", density, minimum=0.001, below=1)
        if objective == "prefix_lm" and density > 0.5:
            raise UserError(
                f"prefix_lm can hide at most half of a text on average. Lower noise_density from {density}."
            )
    if span_length is not None:
        if objective != "span_corruption":
            raise UserError(f"{objective} has no spans to size. Leave out mean_noise_span_length.")
        settings["mean_noise_span_length"] = check_float("mean_noise_span_length", span_length, minimum=1)
    return settings
