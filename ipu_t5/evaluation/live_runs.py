"""Reading checkpoints from a run whose trainer may prune them at any moment."""

from __future__ import annotations

import functools
from typing import Callable, Iterable, Iterator, TypeVar

from ipu_t5.checkpoints.run import Checkpoint
from ipu_t5.checkpoints.sources import Weights, step_of
from ipu_t5.messages import log
from ipu_t5.processes import Team

T = TypeVar("T")


def surviving(
    chosen: Iterable[Weights], choose_again: Callable[[], Iterable[Weights]], read: Callable[[Weights], T], team: Team
) -> Iterator[T]:
    """Reads each of those `chosen`, and passes over any that is pruned first. If all are, it chooses again."""
    while True:
        has_read = has_missed = False
        for source in team.following(chosen):
            found: list[T] = []
            if all(team.each(functools.partial(_read_into, found, read, source))):
                has_read = True
                yield found.pop()
            else:
                has_missed = True
                log.warning(f"Passing over step {step_of(source)}, which was pruned before it could be read.")
        if has_read or not has_missed:
            return
        chosen = choose_again()


def _read_into(found: list[T], read: Callable[[Weights], T], source: Weights) -> bool:
    """Pruning renames the whole folder first. So an error with the folder still there is a real one."""
    try:
        found.append(read(source))
    except Exception:
        if not (isinstance(source, Checkpoint) and source.is_gone()):
            raise
    return bool(found)
