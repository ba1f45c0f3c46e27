"""`ipu-t5 tasks`: what is registered, and whose data is available offline. It reads no data, and asks no server."""

from __future__ import annotations

from typing import Sequence

from ipu_t5.data import registry
from ipu_t5.data.mixture import tasks_of
from ipu_t5.data.protocol import TaskProvider
from ipu_t5.data.public_datasets import DATA_DIR_VARIABLE, data_dir

_USUAL_ORDER = ("train", "validation", "test")


def task_lines() -> list[str]:
    """The table that the command prints."""
    from ipu_t5 import tasks  # Loads seqio, if it is installed.

    tasks.register()
    rows = [("NAME", "AT HAND", "SPLITS")]
    rows += [(name, *_describe(tasks_of(registry.find(name)))) for name in registry.names()]
    width = max(len(name) for name, _, _ in rows)
    return [
        *(f"{name:<{width}}  {state:<7}  {splits}" for name, state, splits in rows),
        "",
        f"At hand means under {DATA_DIR_VARIABLE} ({data_dir() or 'not set'}) or in the Hugging Face hub's cache.",
        "A split in [brackets] isn't: public sets are downloaded on first use. A - marks a Task with data of its own.",
        *([f"The other built-in Tasks are left out. {absence}"] if (absence := registry.load_seqio()) else []),
    ]


def _describe(members: Sequence[TaskProvider]) -> tuple[str, str]:
    """Whether these Tasks' data is local, and their splits. Only built-in sources can tell without reading it."""
    splits = sorted({split for task in members for split in task.splits}, key=_split_order)
    states = [(split, task.is_available_offline(split)) for task in members for split in task.splits]
    missing = {split for split, is_available in states if is_available is False}
    if missing:
        state = "partly" if any(is_available for _, is_available in states) else "no"
    else:
        state = "yes" if all(is_available for _, is_available in states) else "-"
    return state, ", ".join(f"[{split}]" if split in missing else split for split in splits)


def _split_order(split: str) -> tuple[int, str]:
    kind = split.partition("_")[0]
    return _USUAL_ORDER.index(kind) if kind in _USUAL_ORDER else len(_USUAL_ORDER), split
