"""Stands in for `t5.data.utils`: the default vocabulary, and mixing rates."""

from __future__ import annotations

import functools
from typing import Any

import gin

from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.released_models import DEFAULT_VOCABULARY, released_vocabulary
from ipu_t5.core.errors import UserError
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.seqio.task import count_examples
from ipu_t5.data.vocabularies import ModelsOwnVocabulary
from ipu_t5.tokenizers.vocabulary import T5_SENTINELS

DEFAULT_EXTRA_IDS = T5_SENTINELS

__all__ = ["DEFAULT_EXTRA_IDS", "get_default_vocabulary", "rate_num_examples", "rate_unsupervised"]
__getattr__ = module_getattr(__name__, {"DEFAULT_SPM_PATH": lambda: released_vocabulary(DEFAULT_VOCABULARY)[0]})


def get_default_vocabulary() -> seqio.Vocabulary:
    """T5's vocabulary, except that a Task with it takes the vocabulary of the model that reads it."""
    return ModelsOwnVocabulary()


@gin.configurable(module="t5.data.utils")
def rate_num_examples(
    task: seqio.Task,
    maximum: float | None = None,
    temperature: float = 1.0,
    scale: float = 1.0,
    fallback_to_num_input_examples: bool = True,
) -> float:
    """A mixing rate: `min(scale * training examples, maximum) ** (1 / temperature)`."""
    if not fallback_to_num_input_examples and not task.cache_dir:
        raise UserError(f"{task.name!r} isn't cached. Cache it, or set fallback_to_num_input_examples=True.")
    size = count_examples(task, "train") * scale
    return min(size, maximum or size) ** (1 / temperature)


@gin.configurable(module="t5.data.utils")
def rate_unsupervised(task: seqio.Task, value: float = 1e6) -> float:
    """A fixed mixing rate, for an unsupervised Task."""
    return value


def _take_released_vocabularies_from_the_hub() -> None:
    """Task files give gs://t5-data paths straight to seqio, which would open them in cloud storage."""
    original = seqio.SentencePieceVocabulary.__init__

    @functools.wraps(original)
    def initialize(self: Any, sentencepiece_model_file: Any, extra_ids: int = 0, *others: Any, **named: Any) -> None:
        path, sentinels = released_vocabulary(sentencepiece_model_file)
        original(self, path, (extra_ids or 0) + sentinels, *others, **named)

    seqio.SentencePieceVocabulary.__init__ = initialize


_take_released_vocabularies_from_the_hub()
