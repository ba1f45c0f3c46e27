"""Vocabulary repair: the characters that a run's data needs, added before its first step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ipu_t5.core.lengths import BatchShape
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.seeds import derive_seed
from ipu_t5.data.checks.audit import TextPolicy
from ipu_t5.data.checks.needed_pieces import describe, needed_pieces, tasks_to_read
from ipu_t5.estimators.interface import TrainerState
from ipu_t5.models.resizing import with_rows_for
from ipu_t5.tokenizers.vocabulary import SentencePieceVocabulary
from ipu_t5.training.initial_state import ADDED_IDS, InitialState, added_ids

if TYPE_CHECKING:
    from ipu_t5.data.seqio.task_set import TaskSet


# Keys of a run's origin.
_READ = "repaired_for"  # The data that has been read for its characters.


def with_repaired_vocabulary(
    start: InitialState, tasks: TaskSet, rows: BatchShape, policy: TextPolicy, process_group: ProcessGroup, seed: int
) -> InitialState:
    """Adds the pieces that the Tasks need. Their rows stay apart from the tables until `adapted` has had its say."""
    names, old = tasks_to_read(tasks, policy), start.vocabulary
    if not names or not isinstance(old, SentencePieceVocabulary):
        return start

    def read() -> tuple[list[Any], list[str]]:
        data = [tasks.split, {name: value for name, value in tasks.fingerprints().items() if name in names}]
        return data, [] if start.origin.get(_READ) == data else needed_pieces(tasks, old, rows, policy)

    data, pieces = process_group.on_rank_zero(read, no_timeout=True)
    origin = {**start.origin, _READ: data}
    if not pieces:
        return start._replace(origin=origin)
    log.info(f"Adding to the vocabulary: {describe(pieces)}.")
    new = old.with_pieces(pieces)
    origin[ADDED_IDS] = [added_ids(origin).start or old.size, new.size]
    network = with_rows_for(
        start.network, range(old.size, new.size), new.processor.unk_id(), derive_seed(seed, "repair")
    )
    inherited = start.inherited and _without_tables(start.inherited)
    return start._replace(network=network, vocabulary=new, origin=origin, inherited=inherited)


def after_any_repair(state: TrainerState, start: InitialState) -> TrainerState:
    """The part of a resumed checkpoint's optimizer `state` that still applies."""
    assert start.resumed
    if added_ids(start.resumed.state().get("origin", {})) == added_ids(start.origin):
        return state
    log.info("The embeddings have new rows, so their part of the optimizer's state starts afresh.")
    return _without_tables(state)


def _without_tables(state: TrainerState) -> TrainerState:
    """Even a spare row's averages won't do: they say that it has no gradient, which would make its first steps huge."""
    tensors = {key: tensor for key, tensor in state.tensors.items() if not key.startswith(("shared.", "lm_head."))}
    return TrainerState(state.settings, tensors)
