"""From what a user gives as a Task, such as a name, a `Dataset` or a file, to the `TaskSet` that one call reads."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import TYPE_CHECKING, Any, Iterator, Union

from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.checkpoints.manager import CheckpointManager
from ipu_t5.checkpoints.migration import RELEASED_SPLITS, released_held_out_rows
from ipu_t5.core.errors import UserError
from ipu_t5.data import dates, registry
from ipu_t5.data.dataset import Dataset, are_splits
from ipu_t5.data.held_out import SplitRecord
from ipu_t5.data.protocol import Provider
from ipu_t5.data.tables import Source
from ipu_t5.data.task_set import TaskSet, splits_of

if TYPE_CHECKING:
    import seqio

TaskOrName = Union[str, Dataset, "seqio.Task", "seqio.Mixture", Source]

_PATH = re.compile(r"[/\\*?]|\.[A-Za-z]\w*$")  # No built-in Task's name is like one.


def find_provider(given: TaskOrName, split: str = "train", run: CheckpointManager | None = None) -> Provider:
    """The Task or Mixture that is given or named, which may be a built-in one.

    A bare source of rows, such as a file or a frame, becomes that `split` of a `Dataset`, in the `run`'s template.
    """
    if registry.is_registered(given) if isinstance(given, str) else registry.is_provider(given):
        return registry.find(given)
    if not isinstance(given, str) or _PATH.search(given):
        templates = InferenceConfig.of(run.latest()).templates if run else ()
        splits: Any = given if are_splits(given) else {split: given}
        return Dataset(splits, inputs=templates[0] if len(templates) == 1 else None)
    if given == dates.NAME:
        registry.register(dates.Dates())
    else:
        from ipu_t5 import tasks  # Loads seqio, if it is installed.

        tasks.register()
    return registry.find(given)


def open_tasks(given: TaskOrName, split: str, run: CheckpointManager | None = None, quiet: bool = False) -> TaskSet:
    """One split of a Task or Mixture, divided as the `run` has divided it."""
    provider = find_provider(given, str(split), run)
    return TaskSet(
        provider,
        str(split),
        _split_record(run),
        quiet=quiet,
        was_named=given == provider.name if isinstance(given, str) else False,
    )


def open_all_splits(given: TaskOrName, run: CheckpointManager) -> list[TaskSet]:
    provider = find_provider(given, "train", run)
    first, *others = splits_of(provider)
    tasks = TaskSet(provider, first, _split_record(run), quiet=True)
    return [tasks, *(tasks.with_split(split, quiet=True) for split in others)]


def _split_record(run: CheckpointManager | None) -> SplitRecord:
    if not run or not (checkpoints := run.checkpoints()):
        return SplitRecord()

    def states() -> Iterator[dict[str, Any]]:
        for checkpoint in reversed(checkpoints):
            with contextlib.suppress(UserError):  # Whatever reads its weights says that it is damaged.
                yield checkpoint.state()

    recover = functools.partial(released_held_out_rows, run.path, states)
    return SplitRecord(run.path, RELEASED_SPLITS in next(states(), {}), recover)
