"""Vocabulary repair: the characters that a run's data needs, added before its first step."""

from __future__ import annotations

from typing import Any

from ipu_t5.core.lengths import BatchShape
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.seeds import derive_seed
from ipu_t5.data.checks.text_policy import TextPolicy
from ipu_t5.data.checks.vocabulary_coverage import describe_pieces, needed_pieces, tasks_to_read
from ipu_t5.data.task_set import TaskSet
from ipu_t5.estimators.interface import TrainerState
from ipu_t5.models.resizing import with_new_token_embeddings
from ipu_t5.tokenizers.vocabulary import PieceVocabulary, SentencePieceVocabulary
from ipu_t5.training.initial_state import ADDED_IDS, InitialState, added_ids

_PROBES = ("Two  Spaces", "one\nline\tmore", "\ufb01ne x\u00b2 \u00c9")  # What normalizers differ on.
_REPAIRED_FOR = "repaired_for"  # In a run's origin: the data that has been read for its characters.


def with_normalizer_of_tasks(initial: InitialState, tasks: TaskSet) -> InitialState:
    """Takes the Tasks' own vocabulary, if that has the model's pieces but reads text in another way.

    seqio's `normalizer_spec_overrides` makes such a one. The checkpoints then hold it, so `predict` reads text alike.
    """
    own, old = tasks.own_vocabulary(), initial.vocabulary
    if not (isinstance(own, SentencePieceVocabulary) and isinstance(old, PieceVocabulary) and old.agrees_with(own)):
        return initial
    new = SentencePieceVocabulary(own.serialized, len(old.sentinel_ids))
    if old.additions or new.size != old.size or all(new.encode(text) == old.encode(text) for text in _PROBES):
        return initial
    log.info(f"Taking the vocabulary of {tasks.name!r}, which normalizes text otherwise than the model's own.")
    return initial._replace(vocabulary=new)


def with_repaired_vocabulary(
    initial: InitialState, tasks: TaskSet, rows: BatchShape, policy: TextPolicy, process_group: ProcessGroup, seed: int
) -> InitialState:
    """Adds the pieces that the Tasks need to the vocabulary, and rows for them to the network.

    The rows stay apart from the embedding tables until `with_trainable_parameters` has decided what is trained.
    """
    names = tasks_to_read(tasks, policy)
    old = initial.vocabulary
    if not names or not isinstance(old, PieceVocabulary):
        return initial

    def read() -> tuple[list[Any], list[str]]:
        data = [tasks.split, {name: value for name, value in tasks.fingerprints().items() if name in names}]
        if initial.origin.get(_REPAIRED_FOR) == data:
            return data, []
        return data, needed_pieces(tasks, old, rows, policy)

    data, pieces = process_group.on_rank_zero(read, no_timeout=True)
    origin = {**initial.origin, _REPAIRED_FOR: data}
    if not pieces:
        return initial._replace(origin=origin)
    log.info(f"Adding to the vocabulary: {describe_pieces(pieces)}.")
    new = old.with_pieces(pieces)
    if new.size == old.size:  # It had the pieces, and only its normalizer hid them.
        return initial._replace(vocabulary=new, origin=origin)
    origin[ADDED_IDS] = [added_ids(origin).start or old.size, new.size]
    network = with_new_token_embeddings(
        initial.network,
        range(old.size, new.size),
        new.eos_id if new.unk_id is None else new.unk_id,
        derive_seed(seed, "repair"),
    )
    if initial.mesh_optimizer_state:
        initial = initial._replace(mesh_optimizer_state=_without_embeddings(initial.mesh_optimizer_state))
    return initial._replace(network=network, vocabulary=new, origin=origin)


def optimizer_state_after_repair(state: TrainerState, initial: InitialState) -> TrainerState:
    """The part of a resumed checkpoint's optimizer `state` that still applies."""
    assert initial.resumed
    if added_ids(initial.resumed.state().get("origin", {})) == added_ids(initial.origin):
        return state
    log.info("The embeddings have new rows, so their part of the optimizer's state starts afresh.")
    return _without_embeddings(state)


def _without_embeddings(state: TrainerState) -> TrainerState:
    """The optimizer's state, less that of the embedding tables.

    Even a spare row's averages won't do: they say that it has no gradient, which would make its first steps huge.
    """
    tensors = {key: tensor for key, tensor in state.tensors.items() if not key.startswith(("shared.", "lm_head."))}
    return TrainerState(state.settings, tensors)
