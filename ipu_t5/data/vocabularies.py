"""`ModelsOwnVocabulary`, and conversions between this library's vocabularies and seqio's."""

from __future__ import annotations

import copy
import functools
import hashlib
import types
from typing import Any, Callable, Iterable

import numpy as np
import sentencepiece

from ipu_t5.core import hub
from ipu_t5.core.errors import UserError
from ipu_t5.core.tensorflow import is_graph_mode, seqio, tf
from ipu_t5.tokenizers.json_vocabulary import JsonVocabulary
from ipu_t5.tokenizers.vocabulary import (
    ByteVocabulary,
    CustomVocabulary,
    IdVocabulary,
    SentencePieceVocabulary,
    Vocabulary,
)


class _SharingVocabulary(seqio.SentencePieceVocabulary):
    """A SentencePiece vocabulary whose TensorFlow tokenizer is shared by all that have its pieces.

    seqio's makes another for each feature of each pipeline, at over 10 MB apiece with T5's pieces.
    """

    @property
    def tf_tokenizer(self) -> Any:
        if is_graph_mode():  # A graph can't use an eager one.
            return super().tf_tokenizer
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
    """A seqio vocabulary with no file, for one of ours that TensorFlow's SentencePiece can run."""

    def __init__(self, load: Callable[[], Any]):
        super().__init__("<in memory>")
        self._load = load

    @functools.cached_property
    def _vocabulary(self) -> Any:
        return self._load()

    @property
    def _sentencepiece(self) -> SentencePieceVocabulary:
        return getattr(self._vocabulary, "sentencepiece", self._vocabulary)

    @property
    def sp_model(self) -> bytes:
        return self._sentencepiece.serialized

    @property
    def tokenizer(self) -> sentencepiece.SentencePieceProcessor:
        return self._sentencepiece.processor

    @property
    def extra_ids(self) -> int:
        return len(self._vocabulary.sentinel_ids)

    def load_model(self) -> None:
        _ = self._vocabulary

    def _encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text)

    def _encode_tf(self, text: tf.Tensor) -> tf.Tensor:
        if isinstance(self._vocabulary, JsonVocabulary) and self._vocabulary.splits_at_sentinels:
            text = tf.strings.regex_replace(text, r"<extra_id_\d+>", r" \0 ")  # SentencePiece needs each to be a word.
        return super()._encode_tf(text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, seqio.SentencePieceVocabulary) and self._vocabulary.agrees_with(from_seqio(other))

    def __hash__(self) -> int:
        return hash(_InMemoryVocabulary)


class ModelsOwnVocabulary(_InMemoryVocabulary):
    """A seqio vocabulary that stands for that of the model which reads the Task. To seqio alone, it is T5's."""

    def __init__(self) -> None:
        super().__init__(_t5_vocabulary)


class _PythonVocabulary(seqio.Vocabulary):
    """A seqio vocabulary that calls one of ours, in Python. seqio adds only EOS, so this adds the start ids."""

    def __init__(self, vocabulary: Vocabulary):
        super().__init__()
        self._vocabulary = vocabulary

    @property
    def bos_id(self) -> int | None:
        return next(iter(self._vocabulary.start_ids), None)

    @property
    def eos_id(self) -> int:
        return self._vocabulary.eos_id

    @property
    def pad_id(self) -> int:
        return self._vocabulary.pad_id or 0

    @property
    def unk_id(self) -> int | None:
        return self._vocabulary.unk_id

    @property
    def _base_vocab_size(self) -> int:
        return self._vocabulary.size

    def _encode(self, text: str | bytes) -> list[int]:
        text = text.decode(errors="replace") if isinstance(text, bytes) else text
        return [*self._vocabulary.start_ids, *self._vocabulary.encode(text)]

    def _decode(self, ids: Iterable[int]) -> str:
        return self._vocabulary.decode(ids)

    def _encode_tf(self, text: tf.Tensor) -> tf.Tensor:
        if isinstance(text, tf.RaggedTensor):
            return text.with_flat_values(self._encode_tf(text.flat_values))
        text = tf.convert_to_tensor(text)

        def encode(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows = [self._encode(each) for each in texts]
            return np.array([index for row in rows for index in row], np.int32), np.array([*map(len, rows)], np.int64)

        ids, lengths = tf.numpy_function(encode, [tf.reshape(text, [-1])], [tf.int32, tf.int64], stateful=False)
        ids = tf.ensure_shape(ids, [None])
        if not text.shape.rank:
            return ids
        rows = tf.RaggedTensor.from_row_lengths(ids, tf.ensure_shape(lengths, [None]), validate=False)
        for axis in range(text.shape.rank - 1, 0, -1):  # [..., texts, (tokens)], as SentencePiece's op gives.
            rows = tf.RaggedTensor.from_uniform_row_length(rows, tf.shape(text, tf.int64)[axis])
        return rows

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        ids = ids.to_tensor(self.eos_id) if isinstance(ids, tf.RaggedTensor) else tf.convert_to_tensor(ids)

        def decode(rows: np.ndarray) -> np.ndarray:
            texts = [self.decode(rows[place].tolist()).encode() for place in np.ndindex(rows.shape[:-1])]
            return np.array(texts, object).reshape(rows.shape[:-1])

        return tf.ensure_shape(tf.numpy_function(decode, [ids], tf.string, stateful=False), ids.shape[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, seqio.Vocabulary) and self._vocabulary.agrees_with(from_seqio(other))

    def __hash__(self) -> int:
        return hash(_PythonVocabulary)


@functools.lru_cache(maxsize=1)
def _t5_vocabulary() -> Vocabulary:
    return SentencePieceVocabulary(hub.fetch(hub.T5_SMALL, ["spiece.model"]).read_bytes())


def to_seqio(vocabulary: Vocabulary) -> seqio.Vocabulary:
    """The seqio vocabulary that gives the same ids."""
    if isinstance(vocabulary, CustomVocabulary):
        return vocabulary.original
    if isinstance(vocabulary, ByteVocabulary) and not vocabulary.added_tokens:
        return seqio.ByteVocabulary()
    if isinstance(vocabulary, SentencePieceVocabulary) or getattr(vocabulary, "sentencepiece", None):
        return _InMemoryVocabulary(lambda: vocabulary)
    return _PythonVocabulary(vocabulary)


def with_shared_tokenizer(vocabulary: seqio.Vocabulary) -> seqio.Vocabulary:
    """A Task's own vocabulary, made to share its TensorFlow tokenizer with other Tasks if it is seqio's usual kind."""
    if type(vocabulary) is not seqio.SentencePieceVocabulary:
        return vocabulary
    sharing = _SharingVocabulary(vocabulary.sentencepiece_model_file)
    sharing.__dict__.update(vars(vocabulary))
    return sharing


def with_meaning(ids: seqio.PassThroughVocabulary, vocabulary: Vocabulary) -> seqio.PassThroughVocabulary:
    """A copy of a Task's pass-through vocabulary, whose ids `from_seqio` takes for those of the model's."""
    bound = copy.copy(ids)
    bound.models_vocabulary = vocabulary
    return bound


def from_seqio(vocabulary: seqio.Vocabulary) -> Vocabulary:
    """The `Vocabulary` that gives the same ids as seqio's."""
    if isinstance(vocabulary, (_InMemoryVocabulary, _PythonVocabulary)):
        return vocabulary._vocabulary
    if type(vocabulary) in (seqio.SentencePieceVocabulary, _SharingVocabulary):
        return _parse_sentencepiece(vocabulary.sp_model)
    if isinstance(vocabulary, seqio.PassThroughVocabulary):
        return getattr(vocabulary, "models_vocabulary", None) or IdVocabulary(vocabulary.vocab_size, vocabulary.eos_id)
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
