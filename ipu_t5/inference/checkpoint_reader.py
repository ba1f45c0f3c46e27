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
    """All that a call needs of a checkpoint, which may be gone by now."""

    source: Weights
    state: dict[str, Any]
    attachments: Attachments
    inference: InferenceConfig
    vocabulary: Vocabulary
    network: T5


@dataclass(frozen=True)
class CheckpointReader:
    loader: ModelLoader
    process_group: ProcessGroup
    of_task: TaskVocabulary = lambda: None

    def one(self, step: Step) -> Contents:
        def choose() -> list[Weights]:
            return [self.process_group.on_rank_zero(lambda: self.loader.select_one(step))]

        return next(self.each(choose(), choose))

    def each(self, chosen: Iterable[Weights], choose_again: Callable[[], Iterable[Weights]]) -> Iterator[Contents]:
        """Passes over any that is pruned before it is read. If all are, it chooses again."""
        while True:
            has_read = has_missed = False
            for source in self.process_group.following(chosen):
                found: list[Contents] = []
                if all(self.process_group.on_every_rank(functools.partial(self._read_into, found, source))):
                    has_read = True
                    yield found.pop()
                else:
                    has_missed = True
                    log.warning(f"Passing over step {step_of(source)}, which was pruned before it could be read.")
            if has_read or not has_missed:
                return
            chosen = choose_again()

    def _read_into(self, found: list[Contents], source: Weights) -> bool:
        """Pruning renames the whole folder first. So an error with the folder still there is a real one."""
        saved = source if isinstance(source, Checkpoint) else None
        try:
            # These may rightly be missing, so they come before the weights, which show if the folder has gone.
            state, attachments = (saved.state(), read_attachments(saved.folder)) if saved else ({}, {})
            config, vocabulary = InferenceConfig.of(source), self.loader.vocabulary(source, self.of_task)
            found.append(Contents(source, state, attachments, config, vocabulary, self.loader.network(source)))
        except Exception:
            if not (saved and saved.is_gone()):
                raise
        return bool(found)
