"""`add_task`: a seqio Task from a user's own files or lists."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ipu_t5.data.pairs import UserSplits
from ipu_t5.data.tables import Column, Options, Source
from ipu_t5.errors import UserError
from ipu_t5.metrics import Metric, as_metrics
from ipu_t5.normalization import comparable_text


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
) -> Any:
    """Registers a `seqio.Task`, replacing any of that name, and returns it. Files are read when first needed.

    Args:
        name: The name to give to `Model.train` and `Model.eval`.
        splits: Such as {"train": source, "validation": source}. A source is a file (TSV, CSV, JSON Lines, JSON,
            Parquet or xlsx, perhaps gzipped), a glob or a list of files; line-aligned files as {"inputs": file,
            "targets": file}; a list of pairs or dicts; a pandas frame; or a Hugging Face dataset.
        inputs: A column's name, its position from 0, or a template such as "summarize: {article}". A source with
            two columns, or with columns named inputs and targets, needs neither this nor `targets`.
        targets: Likewise.
        metrics: Names from `ipu_t5.metrics`, or seqio metric functions.
        validation_size: Moves this share, or this number, of the "train" rows into a "validation" split.
        seed: Chooses those rows.
        **options: For what a file leaves in doubt: `format`, `encoding`, `separator`, `quoting`, `header`,
            `pattern`, `sheet` and `missing`. See `ipu_t5.data.tables.Options`.
    """
    if not isinstance(name, str) or not isinstance(splits, Mapping) or not splits:
        raise UserError("add_task takes a name and a dict of splits, as in add_task('mine', {'train': 'train.tsv'}).")
    columns, metric_functions = {"inputs": inputs, "targets": targets}, as_metrics(metrics)
    user_splits = UserSplits(name, splits, columns, Options.from_keywords(**options), validation_size, seed)

    from ipu_t5.data.text_task import UserSource, register_text_task  # Loads seqio.

    return register_text_task(name, UserSource(user_splits), metric_functions, comparable_text)
