"""Which of its starting model's decoding settings a run keeps."""

from __future__ import annotations

from typing import Sequence

from ipu_t5.checkpoints.decoding_defaults import DecodingDefaults
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.logging import log
from ipu_t5.data.protocol import Task
from ipu_t5.decoding.transformers_options import SHARED_OPTIONS
from ipu_t5.tokenizers.vocabulary import Vocabulary

_SAMPLE = 500  # Of each Task's targets.
_MAX_RULED_OUT = 0.1  # The share of targets that a setting may forbid. A summarizer's own forbid a few of its targets.


def inherited_decoding(
    start: DecodingDefaults, tasks: Sequence[Task], split: str, vocabulary: Vocabulary, has_labels: bool
) -> DecodingDefaults:
    """The settings of `start` that suit these Tasks. A classifier keeps none, and the Tasks decide the length cap."""
    start = start.without("max_length")
    options = {name: x for name, x in start.options.items() if name in (*SHARED_OPTIONS, "as_transformers")}
    for task in tasks if options.keys() & {"min_length", "no_repeat_ngram_size"} else ():
        pairs = task.texts(split, vocabulary, Lengths()._asdict(), _SAMPLE)
        targets = [vocabulary.sequence(vocabulary.encode(target)).tolist() for _, target in pairs]
        ruled_out = {
            "min_length": sum(len(ids) < options.get("min_length", 0) for ids in targets),
            "no_repeat_ngram_size": sum(_repeats(ids, options.get("no_repeat_ngram_size", 0)) for ids in targets),
        }
        options = {name: x for name, x in options.items() if ruled_out.get(name, 0) <= _MAX_RULED_OUT * len(targets)}
    if has_labels:
        options = {}
    if options:
        kept = ", ".join(f"{name}={value}" for name, value in options.items())
        log.info(f"The run keeps its starting model's decoding settings: {kept}.")
    if dropped := [*(name for name in start.options if name not in options), *start.unsupported]:
        log.info(f"The run leaves out its starting model's {', '.join(dropped)}, which may not suit its targets.")
    return DecodingDefaults(options)


def _repeats(ids: list[int], size: int) -> bool:
    ngrams = list(zip(*(ids[start:] for start in range(size))))
    return len(set(ngrams)) < len(ngrams)
