"""Reading checkpoints from a run whose trainer may prune them at any moment."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Iterator, NamedTuple

from ipu_t5.checkpoints.attachments import Attachments, read_attachments
from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.checkpoints.manager import Checkpoint, Step
from ipu_t5.checkpoints.sources import Weights, step_of
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.inference.loading import ModelLoader, TaskVocabulary
from ipu_t5.models.t5 import T5
from ipu_t5.tokenizers.vocabulary import Vocabulary


class Contents(NamedTuple):
    """All that a call needs of a checkpoint, held in memory, since its folder may be pruned at any moment."""

    source: Weights
    state: dict[str, Any]
    attachments: Attachments
    inference: InferenceConfig
    vocabulary: Vocabulary
    network: T5


@dataclass(frozen=True)
class CheckpointReader:
    """Loads checkpoints on every process, from a run whose trainer may prune them meanwhile."""

    loader: ModelLoader
    process_group: ProcessGroup
    task_vocabulary: TaskVocabulary = lambda: None

    def one(self, step: Step) -> Contents:
        """Loads the checkpoint of one step, which is chosen as for `eval`."""

        def choose() -> list[Weights]:
            return [self.process_group.on_rank_zero(lambda: self.loader.select_one(step))]

        return next(self.each(choose(), choose))

    def each(self, chosen: Iterable[Weights], choose_again: Callable[[], Iterable[Weights]]) -> Iterator[Contents]:
        """Loads each of `chosen` in turn, skipping any that is pruned first. If all are, it calls `choose_again`."""
        while True:
            has_read = has_missed = False
            for source in self.process_group.iterate_on_rank_zero(chosen):
                loaded: list[Contents] = []
                if all(self.process_group.on_every_rank(functools.partial(self._read_into, loaded, source))):
                    has_read = True
                    yield loaded.pop()
                else:
                    has_missed = True
                    log.warning(f"Passing over step {step_of(source)}, which was pruned before it could be read.")
            if has_read or not has_missed:
                return
            chosen = choose_again()

    def _read_into(self, loaded: list[Contents], source: Weights) -> bool:
        """Appends the checkpoint to `loaded`, or returns False if it has been pruned.

        Pruning renames the whole folder first. So an error with the folder still there is a real one.
        """
        saved = source if isinstance(source, Checkpoint) else None
        try:
            # These may rightly be missing, so they come before the weights, which show if the folder has gone.
            state = saved.state() if saved else {}
            attachments = read_attachments(saved.folder) if saved else {}
            config = InferenceConfig.of(source)
            vocabulary = self.loader.vocabulary(source, self.task_vocabulary)
            loaded.append(Contents(source, state, attachments, config, vocabulary, self.loader.network(source)))
        except Exception:
            if not (saved and saved.is_gone()):
                raise
        return bool(loaded)
