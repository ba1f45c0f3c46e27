"""`add_attribute_task`: unpaired texts, each with an attribute, from a user's own files or lists."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping

from ipu_t5.core.checks import check_int
from ipu_t5.core.errors import UserError
from ipu_t5.data.attribute_splits import (
    Direction,
    SplitsWithValidation,
    UserAttributeSplits,
)
from ipu_t5.data.grouping import Attribute
from ipu_t5.data.tables import Column, Options, Source
from ipu_t5.data.tables.splitting import check_validation_size

if TYPE_CHECKING:
    from ipu_t5.core.tensorflow import seqio


def add_attribute_task(
    name: str,
    splits: Mapping[str, Mapping[Attribute, Source] | Source],
    *,
    text: Column | None = None,
    attribute: Column | None = None,
    references: Mapping[str, Mapping[Attribute | Direction, Source]] | None = None,
    reference: Column | None = None,
    validation_size: float | None = None,
    seed: int = 0,
    **options: Any,
) -> seqio.Task:
    """Registers a `seqio.Task` for attribute transfer, replacing any of that name, and returns it.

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
    given = UserAttributeSplits(name, splits, columns, references or {}, Options.from_keywords(**options))
    size = check_validation_size(validation_size, given.names)
    seed = check_int("seed", seed, minimum=0)
    if size and "train" in (references or {}):
        raise UserError("validation_size can't hold out references. Give a 'validation' split with its own instead.")

    from ipu_t5.data.seqio.attribute_task import register_attribute_task  # Loads seqio.

    task = register_attribute_task(name, SplitsWithValidation(given, size, seed) if size else given)
    if given.arguments:
        holdout = {"validation_size": size, "seed": seed} if size else {}
        task.recipe = ("add_attribute_task", {"name": name, **given.arguments, **holdout})
    return task
