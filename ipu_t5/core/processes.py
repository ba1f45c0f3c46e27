"""The process group: the processes that run one script together, and the collective calls that they make."""

from __future__ import annotations

import os
import pickle
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence, TypeVar

from ipu_t5.core.errors import UserError, first_line

T = TypeVar("T")


def under_torchrun() -> bool:
    """Whether torchrun launched this process."""
    return all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def torchrun_processes() -> int:
    """How many processes torchrun launched, or 1 without it."""
    return int(os.environ["WORLD_SIZE"]) if under_torchrun() else 1


def under_poprun() -> bool:
    """Whether PopRun, Graphcore's launcher, launched this process."""
    return any(name.startswith("POPDIST_") for name in os.environ)


def is_first_process() -> bool:
    """Whether this is rank 0, which prints, as far as the launcher says. It needs no process group."""
    if under_torchrun():
        return os.environ["RANK"] == "0"
    return not under_poprun() or os.environ.get("OMPI_COMM_WORLD_RANK", "0") == "0"


class _Outcome(NamedTuple):
    result: Any
    error: Exception | None


class ProcessGroup:
    """A group of one process, and the base class of larger ones, which supply `gather` and `broadcast`.

    Every process must make the same calls in the same order.
    """

    rank = 0
    size = 1
    _collectives: Sequence[Callable[[], Any]] = ()  # Those that rank 0 may call from a job of `on_rank_zero`.
    _in_rank_zero_job = False

    def gather(self, value: T) -> list[T]:
        """Every process's value, in order of rank."""
        return [value]

    def broadcast(self, value: T, no_timeout: bool = False) -> T:
        """The first process's value. If `no_timeout`, the others wait for it without a time limit."""
        return value

    def barrier(self) -> None:
        """Waits until every process has come here, however long the first one takes."""
        self.broadcast(None, no_timeout=True)
        self.gather(None)

    def on_rank_zero(self, job: Callable[[], T], no_timeout: bool = False) -> T:
        """Runs `job` on the first process. All get its result, or its error."""
        if self.size == 1 or self._in_rank_zero_job:
            return job()
        if self.rank == 0:
            self._in_rank_zero_job = True
            try:
                result = job()
            except (Exception, SystemExit) as error:
                self.broadcast(_Outcome(None, _picklable(error, self.rank)), no_timeout)
                raise
            finally:
                self._in_rank_zero_job = False
            self.broadcast(_Outcome(result, None), no_timeout)
            return result
        message: Any
        # An int asks this rank to join in one of `_collectives`. The job's outcome comes last.
        while isinstance(message := self.broadcast(None, no_timeout), int):
            self._collectives[message]()
        if message.error:
            raise message.error
        return message.result

    def callable_from_rank_zero(self, collectives: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        """Wraps collective functions so that a job in `on_rank_zero` may call them too. They replace earlier ones."""
        self._collectives = collectives

        def wrapped(index: int) -> Callable[[], T]:
            return lambda: self._collectives[self.broadcast(index) if self._in_rank_zero_job else index]()

        return list(map(wrapped, range(len(collectives))))

    def on_every_rank(self, job: Callable[[], T]) -> list[T]:
        """Runs `job` on every process, and returns all the results. If it raises on any, it raises on all."""
        if (
            self._in_rank_zero_job
        ):  # The others are waiting for the end of a job in `on_rank_zero`, and would never answer.
            return [job()]
        try:
            result = job()
        except Exception as error:
            self.gather(_Outcome(None, _picklable(error, self.rank)))
            raise
        outcomes = self.gather(_Outcome(result, None))
        for outcome in outcomes:
            if outcome.error:
                raise outcome.error
        return [outcome.result for outcome in outcomes]

    def iterate_on_rank_zero(self, items: Iterable[T]) -> Iterator[T]:
        """Yields the first process's items on every process, however long each takes to come."""
        iterator = iter(items)
        while (item := self.on_rank_zero(lambda: next(iterator, None), no_timeout=True)) is not None:
            yield item

    def check_same(self, subject: str, value: Any, remedy: str) -> None:
        """Checks that every process has the same `value`. `subject` and `remedy` are for the error."""
        first, *others = self.gather(value)
        for rank, other in enumerate(others, start=1):
            if other != first:
                raise UserError(
                    f"The processes disagree on {subject}: rank 0 has {first!s:.300}, and rank {rank} has "
                    f"{other!s:.300}. {remedy}"
                )


def _picklable(error: BaseException, rank: int) -> Exception:
    """An error that pickles. One that a script may be ready to catch keeps its type, if it can."""
    if isinstance(error, (UserError, OSError)):
        try:
            return pickle.loads(pickle.dumps(error))
        except (pickle.PicklingError, AttributeError, TypeError):
            return UserError(str(error))
    return RuntimeError(f"Rank {rank} stopped with {type(error).__name__}: {first_line(error)}")
