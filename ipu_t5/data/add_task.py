"""`add_task`, `add_unsupervised_task` and `add_attribute_task`: named Tasks over a user's own files or lists."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from ipu_t5.core.checks import PathLike, check_choice, check_float, check_seed, checks_arguments, local_path
from ipu_t5.core.errors import UserError
from ipu_t5.data import registry
from ipu_t5.data.attribute_dataset import AttributeDataset
from ipu_t5.data.attribute_splits import Direction, UserAttributeSplits
from ipu_t5.data.dataset import OPTION_NAMES, Dataset
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.data.held_out import check_validation_size
from ipu_t5.data.tables import Column, Options, Source
from ipu_t5.metrics import Metric

if TYPE_CHECKING:
    from ipu_t5.core.tensorflow import seqio


_OBJECTIVES = ("span_corruption", "prefix_lm", "iid_denoising")


@registry.registers
@checks_arguments(OPTION_NAMES)
def add_task(
    name: str,
    splits: Mapping[str, Source],
    *,
    inputs: Column | None = None,
    targets: Column | None = None,
    metrics: Sequence[str | Metric] | str | Metric = ("accuracy",),
    validation_size: float | None = None,
    seed: int = 0,
    balance: bool = False,
    attribute: Column | None = None,
    **options: Any,
) -> seqio.Task:
    """Registers a `Dataset` as a `seqio.Task`, replacing any of that name, and returns the Task. It reads nothing yet.

    Without seqio, `Model` still knows the name, and the `Dataset` is returned.

    Args:
        name: The name to give to `Model.train` and `Model.eval`.
        splits: Such as {"train": source, "validation": source}. The sources are as for `Dataset`.
        inputs: As for `Dataset`.
        targets: As for `Dataset`.
        metrics: As for `Dataset`.
        validation_size: As for `Dataset`.
        seed: As for `Dataset`.
        balance: As for `Dataset`.
        attribute: As for `Dataset`.
        **options: As for `Dataset`.
    """
    if not isinstance(name, str) or not isinstance(splits, Mapping) or not splits:
        raise UserError("add_task takes a name and a dict of splits, as in add_task('mine', {'train': 'train.tsv'}).")
    dataset = Dataset(
        splits,
        inputs=inputs,
        targets=targets,
        metrics=metrics,
        validation_size=validation_size,
        seed=seed,
        balance=balance,
        attribute=attribute,
        **options,
    )
    return dataset.renamed(name)


@checks_arguments()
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

    from ipu_t5.data.seqio.data_sources import CorpusSource, register_corpus_task
    from ipu_t5.data.seqio.span_denoising import OBJECTIVE_PREPROCESSORS  # These load seqio.

    source = CorpusSource(paths, paths.__getitem__, fraction)
    task = register_corpus_task(name, source, functools.partial(OBJECTIVE_PREPROCESSORS[objective], **noise))
    settings = {
        "objective": objective,
        "noise_density": noise_density,
        "mean_noise_span_length": mean_noise_span_length,
    }
    # The call that makes this Task again, for the run's record.
    task.defining_call = (
        "add_unsupervised_task",
        {"name": name, "splits": paths, **settings, "validation_fraction": fraction},
    )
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


@registry.registers
@checks_arguments(OPTION_NAMES)
def add_attribute_task(
    name: str,
    splits: Mapping[str, Mapping[Attribute, Source] | Source],
    *,
    text: Column | None = None,
    attribute: Column | None = None,
    references: Mapping[str, Mapping[Attribute | Direction, Source]] | None = None,
    reference: Column | None = None,
    pairs: Mapping[Direction, Source] | None = None,
    validation_size: float | None = None,
    seed: int = 0,
    **options: Any,
) -> seqio.Task:
    """Registers a `seqio.Task` for attribute transfer, replacing any of that name, and returns it.

    As `add_task` does, it works without seqio too.

    Args:
        name: The name to give to `Model.train` and `Model.eval`.
        splits: Each is {attribute: source}, a source being a file with a text on each line, a list of texts, or a
            table. Or it is one table with a column of texts and a column of attributes.
        text: A table's column of texts, by name or position, or a template. It is optional where there are one or two
            columns, or where they are named text and attribute.
        attribute: A table's column of attributes, in the same forms as `text`.
        references: People's rewrites, to compare with, as {split: {(from, to): source}} with one for each text of
            `from`. With two attributes, `from` alone will do.
        reference: The references' column, if they are in a table with several.
        pairs: Rewritten examples for `Rewriting` to train on too, as {(from, to): source}. A source has two columns, a
            text and then its rewrite, or columns named inputs and targets, or after the two attributes.
        validation_size: Moves this share, or this number, of each attribute's distinct "train" texts into a
            "validation" split.
        seed: Chooses the texts that `validation_size` moves.
        **options: How to read the files, as for `add_task`. See `ipu_t5.data.tables.Options`.
    """
    if not isinstance(name, str) or not isinstance(splits, Mapping) or not splits:
        raise UserError(
            "add_attribute_task takes a name and a dict of splits, as in "
            "add_attribute_task('tone', {'train': {'formal': 'formal.txt', 'casual': 'casual.txt'}})."
        )
    columns = {"text": text, "attribute": attribute, "reference": reference}
    given = UserAttributeSplits(
        name, splits, columns, references or {}, {} if pairs is None else pairs, Options.from_keywords(**options)
    )
    size = check_validation_size(validation_size, given.names)
    seed = check_seed(seed)
    if size and "train" in (references or {}):
        raise UserError("validation_size can't hold out references. Give a 'validation' split with its own instead.")
    holdout = {"validation_size": size, "seed": seed} if size else {}
    call = ("add_attribute_task", {"name": name, **given.arguments, **holdout}) if given.arguments else None
    return AttributeDataset(name, given.with_leniency, size, seed, call)
