"""`ipu-t5 tasks`: what is registered, and whose data is available offline. It reads no data, and asks no server."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

if TYPE_CHECKING:
    from ipu_t5.core.tensorflow import seqio

_USUAL_ORDER = ("train", "validation", "test")


def task_lines() -> list[str]:
    """The table that the command prints."""
    from ipu_t5 import tasks  # These load seqio.
    from ipu_t5.core.tensorflow import seqio
    from ipu_t5.data.public_datasets import DATA_DIR_VARIABLE, data_dir
    from ipu_t5.data.seqio.task_set import find_provider, registered_names

    tasks.register()
    rows = [("NAME", "AT HAND", "SPLITS")]
    rows += [(name, *_describe(seqio.get_subtasks(find_provider(name)))) for name in registered_names()]
    width = max(len(name) for name, _, _ in rows)
    return [
        *(f"{name:<{width}}  {state:<7}  {splits}" for name, state, splits in rows),
        "",
        f"At hand means under {DATA_DIR_VARIABLE} ({data_dir() or 'not set'}) or in the Hugging Face hub's cache.",
        "A split in [brackets] isn't: public sets are downloaded on first use. A - marks a Task with data of its own.",
    ]


def _describe(members: Sequence[seqio.Task]) -> tuple[str, str]:
    """Whether these Tasks' data is local, and their splits. Only built-in sources can tell without reading it."""
    splits = sorted({split for task in members for split in task.splits}, key=_split_order)
    sources = [task.source for task in members if hasattr(task.source, "is_available_offline")]
    states = [(split, source.is_available_offline(split)) for source in sources for split in source.splits]
    missing = {split for split, is_available in states if not is_available}
    if missing:
        state = "partly" if any(is_available for _, is_available in states) else "no"
    else:
        state = "yes" if len(sources) == len(members) else "-"
    return state, ", ".join(f"[{split}]" if split in missing else split for split in splits)


def _split_order(split: str) -> tuple[int, str]:
    kind = split.partition("_")[0]
    return _USUAL_ORDER.index(kind) if kind in _USUAL_ORDER else len(_USUAL_ORDER), split
