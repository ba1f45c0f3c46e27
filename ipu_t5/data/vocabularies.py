"""`ModelsOwnVocabulary`, and conversions between this library's vocabularies and seqio's."""

from __future__ import annotations

import functools
import hashlib
import types
from typing import Any, Callable

import sentencepiece

from ipu_t5.core import hub
from ipu_t5.core.errors import UserError
from ipu_t5.core.tensorflow import seqio, tf
from ipu_t5.tokenizers.vocabulary import ByteVocabulary, CustomVocabulary, SentencePieceVocabulary, Vocabulary


class _SharingVocabulary(seqio.SentencePieceVocabulary):
    """A SentencePiece vocabulary whose TensorFlow tokenizer is shared by all that have its pieces.

    seqio's makes another for each feature of each pipeline, at over 10 MB apiece with T5's pieces.
    """

    @property
    def tf_tokenizer(self) -> Any:
        return _tf_tokenizer(self.sp_model)


@functools.lru_cache(maxsize=None)
def _tf_tokenizer(serialized: bytes) -> Any:
    """TensorFlow's tokenizer for a SentencePiece model, which any pipeline may use for the life of the process."""
    from tensorflow_text.python.ops import sentencepiece_tokenizer as ops

    with tf.init_scope():  # Outside the function that is being traced.
        tokenizer = ops.SentencepieceTokenizer(model=serialized)
        # A resource without a name goes with TensorFlow's cache of kernels, which `tf.random.set_seed` empties.
        name = f"ipu_t5_{hashlib.sha256(serialized).hexdigest()}"
        handle = ops.gen_sentencepiece_tokenizer.sentencepiece_op(model=serialized, shared_name=name)
    tokenizer._model_resource = types.SimpleNamespace(resource_handle=handle)
    return tokenizer


class _InMemoryVocabulary(_SharingVocabulary):
    """A seqio vocabulary with no file. Ours may have come from a tokenizer.json, or a checkpoint since pruned."""

    def __init__(self, load: Callable[[], Any]):
        super().__init__("<in memory>")
        self._load = load

    @functools.cached_property
    def _vocabulary(self) -> SentencePieceVocabulary:
        return self._load()

    @property
    def sp_model(self) -> bytes:
        return self._vocabulary.serialized

    @property
    def tokenizer(self) -> sentencepiece.SentencePieceProcessor:
        return self._vocabulary.processor

    @property
    def extra_ids(self) -> int:
        return len(self._vocabulary.sentinel_ids)

    def load_model(self) -> None:
        _ = self._vocabulary

    def __eq__(self, other: object) -> bool:
        return isinstance(other, seqio.SentencePieceVocabulary) and self._vocabulary.agrees_with(from_seqio(other))

    def __hash__(self) -> int:
        return hash(_InMemoryVocabulary)


class ModelsOwnVocabulary(_InMemoryVocabulary):
    """A seqio vocabulary that stands for that of the model which reads the Task. To seqio alone, it is T5's."""

    def __init__(self) -> None:
        super().__init__(_t5_vocabulary)


@functools.lru_cache(maxsize=1)
def _t5_vocabulary() -> Vocabulary:
    return SentencePieceVocabulary(hub.fetch(hub.T5_SMALL, ["spiece.model"]).read_bytes())


def to_seqio(vocabulary: Vocabulary) -> seqio.Vocabulary:
    """The seqio vocabulary that gives the same ids."""
    if isinstance(vocabulary, CustomVocabulary):
        return vocabulary.original
    if isinstance(vocabulary, ByteVocabulary):
        return seqio.ByteVocabulary()
    return _InMemoryVocabulary(lambda: vocabulary)


def with_shared_tokenizer(vocabulary: seqio.Vocabulary) -> seqio.Vocabulary:
    """A Task's own vocabulary, made to share its TensorFlow tokenizer with other Tasks if it is seqio's usual kind."""
    if type(vocabulary) is not seqio.SentencePieceVocabulary:
        return vocabulary
    sharing = _SharingVocabulary(vocabulary.sentencepiece_model_file)
    sharing.__dict__.update(vars(vocabulary))
    return sharing


def from_seqio(vocabulary: seqio.Vocabulary) -> Vocabulary:
    """The `Vocabulary` that gives the same ids as seqio's."""
    if isinstance(vocabulary, _InMemoryVocabulary):
        return vocabulary._vocabulary
    if type(vocabulary) in (seqio.SentencePieceVocabulary, _SharingVocabulary):
        return _parse_sentencepiece(vocabulary.sp_model)
    if type(vocabulary) is seqio.ByteVocabulary:
        return ByteVocabulary()
    if not isinstance(vocabulary, seqio.Vocabulary):
        raise UserError(
            f"vocabulary must be a SentencePiece file, a hub name or a seqio.Vocabulary, not {vocabulary!r}."
        )
    return CustomVocabulary(vocabulary)


@functools.lru_cache(maxsize=4)
def _parse_sentencepiece(serialized: bytes) -> Vocabulary:
    """Parses a model once, since a large mixture names the same vocabulary hundreds of times."""
    return SentencePieceVocabulary(serialized, extra_ids=0)
