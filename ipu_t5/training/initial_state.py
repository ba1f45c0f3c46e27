"""What a run starts with besides its weights: LoRA's adapters, and its Tasks' templates, labels and lengths."""

from __future__ import annotations

import collections
import contextlib
import re
from typing import TYPE_CHECKING, Any, Mapping, Sequence

from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.checkpoints.lora_adapters import identify_base, read_settings
from ipu_t5.checkpoints.origin import name_of
from ipu_t5.checkpoints.weights import is_adapter
from ipu_t5.core.errors import NotFoundError, UserError
from ipu_t5.core.lengths import MAX_LENGTH, Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.core.seeds import derive_seed
from ipu_t5.estimators.interface import Estimator
from ipu_t5.inference.loading import InitialState
from ipu_t5.models.lora_adapters import has_shape_of, tunable, with_lora
from ipu_t5.models.resizing import with_rows_apart, with_spare_rows
from ipu_t5.nn.lora import LoRA
from ipu_t5.optim.optimizers import LAMB, Adafactor, AdamW, Optimizer
from ipu_t5.tokenizers.vocabulary import Vocabulary
from ipu_t5.training.vocabulary_repair import added_ids
from ipu_t5.training.workload import VariableFilter, as_predicate

if TYPE_CHECKING:
    from ipu_t5.data.seqio.task_set import TaskSet


_MAX_LABELS = 100
_MIN_INPUTS = 3
_LONGEST_LABEL = 80  # In characters.


def default_optimizer(estimator: Estimator, lora: LoRA | None) -> Optimizer:
    """Adafactor would hardly move an adapter, and what it saves in memory no longer matters."""
    return estimator.default_optimizer() if lora is None else AdamW()


def adapted(
    start: InitialState, lora: LoRA | None, optimizer: Optimizer, variable_filter: VariableFilter, seed: int
) -> InitialState:
    """Comes after any other change to the network, since the base's fingerprint must be that of what is trained."""
    if start.resumed:
        _refuse_a_change(start, lora)
    elif start.network.lora and not (lora and has_shape_of(start.network, lora)):
        log.info(f"Merging the starting model's adapter, to train {'a new one' if lora else 'all the weights'}.")
    network = with_lora(start.network, lora, derive_seed(seed, "lora"))
    if lora is None:
        ids, is_trained = added_ids(start.origin), as_predicate(variable_filter)
        if ids and len(network.shared.weight) > len(start.network.shared.weight):
            network = with_spare_rows(network)
        # Whatever the filter freezes, a piece that the run has added would be of no use with its random rows.
        frozen = [name for name in network.tables if ids and not is_trained(f"{name}.weight")]
        return start._replace(network=with_rows_apart(network, ids, frozen))

    if network.base is None:
        network.base = identify_base(network, name_of(start.origin))
    trained, total = (sum(p.numel() for p in each) for each in (tunable(network).values(), network.parameters()))
    log.info(f"LoRA's adapters are {trained:,} of the {total:,} parameters.")
    if isinstance(optimizer, LAMB) or (isinstance(optimizer, Adafactor) and optimizer.multiply_by_parameter_scale):
        log.warning(
            f"{type(optimizer).__name__} sizes its steps by the weights, and half of LoRA's start at zero, so it will "
            "learn very slowly. Use AdamW, or Adafactor(multiply_by_parameter_scale=False)."
        )
    return start._replace(network=network, inherited=None)


def _refuse_a_change(start: InitialState, lora: LoRA | None) -> None:
    assert start.resumed
    folder, run = start.resumed.folder, start.resumed.folder.parent
    own = read_settings(folder)[0] if is_adapter(folder) else None
    if own == lora or (lora and has_shape_of(start.network, lora)):
        return
    raise UserError(
        f"{run} has been trained with lora={own}, and can't go on with lora={lora}. "
        f"Give that same setting, or finetune from {run} into a new model_dir."
    )


def with_inference_config(
    start: InitialState, tasks: TaskSet, sequence_length: Mapping[str, int] | None, process_group: ProcessGroup
) -> InitialState:
    """Reads the Tasks through, unless the run has already done so for this data."""
    saved, drawn = InferenceConfig.of(start.resumed), [task for task, _ in tasks.drawn_tasks(start.vocabulary)]
    subject = [
        tasks.split,
        process_group.on_rank_zero(tasks.fingerprints, no_timeout=True),
        start.vocabulary.size,
        sequence_length is None,
    ]
    origin, labels, lengths = start.origin, saved.labels, saved.lengths
    if origin.get("measured_for") != subject:
        labels = process_group.on_rank_zero(lambda: _labels(drawn, tasks.split), no_timeout=True)
        lengths, is_sample = process_group.on_rank_zero(
            lambda: _lengths([] if sequence_length else drawn, tasks.split), no_timeout=True
        )
        if not saved.sequence_length:  # The model can still write what an earlier Task taught it.
            lengths = Lengths(*map(max, lengths, saved.lengths))
        origin = {**origin, "measured_for": subject, "lengths_are_of_a_sample": is_sample}
    sources = (getattr(task.source, "user_splits", None) for task in drawn)
    templates = list(dict.fromkeys(source and source.inputs for source in sources))
    earlier = [each for each in [*saved.earlier_templates, *saved.templates] if each not in templates]
    config = InferenceConfig(templates, [each for each in earlier if each is not None], labels, lengths=lengths)
    return start._replace(origin=origin, inference=config.with_sequence_length(sequence_length))


def lengths_to_check(task_sets: Sequence[TaskSet], vocabulary: Vocabulary) -> Lengths:
    """Those that would hold every split's texts, as far as they are within the limit."""
    from ipu_t5.data.seqio.lengths import longest_texts  # Loads seqio.

    lengths = Lengths()
    for tasks in task_sets:
        for task in tasks.tasks(vocabulary):
            with contextlib.suppress(NotFoundError):  # `check` names a split that is missing.
                longest = longest_texts(task, tasks.split).lengths
                lengths = lengths.holding(Lengths(*(min(length, MAX_LENGTH) for length in longest)), tasks.name)
    return lengths


def _lengths(tasks: Sequence[Any], split: str) -> tuple[Lengths, bool]:
    """Also returns whether an example that reaches them is one that they have cut."""
    from ipu_t5.data.seqio.lengths import longest_texts, takes_lengths  # These load seqio.
    from ipu_t5.data.seqio.task_set import is_benchmark

    lengths, is_sample = Lengths(), False
    for task in tasks:
        longest = longest_texts(task, split)
        lengths = lengths.holding(longest.lengths, f"the {split!r} split of {task.name!r}")
        is_sample |= longest.is_sample
    if lengths != Lengths():
        log.info(f"Making room for {lengths.inputs:,} input and {lengths.targets:,} target tokens, to cut no text.")
    return lengths, is_sample and not any(takes_lengths(task) or is_benchmark(task) for task in tasks)


def _labels(tasks: Sequence[Any], split: str) -> list[str]:
    """Empty unless every Task is a classification."""
    found: dict[str, None] = {}
    for task in tasks:
        own = getattr(task.source, "label_words", None)
        if not (own := _repeated_targets(task, split) if own is None else own):
            return []
        found.update(dict.fromkeys(own))
    return list(found)


def _repeated_targets(task: Any, split: str) -> list[str]:
    """The targets, if they are few and short. One that few inputs have is left out, as it may be private."""
    from ipu_t5.data.seqio.task_texts import TaskTexts  # Loads seqio.

    inputs_of: dict[str, set[str]] = collections.defaultdict(set)
    for inputs, target in TaskTexts(task, split, Lengths()._asdict()).untokenized():
        if len(own := inputs_of[target.strip()]) < _MIN_INPUTS:
            own.add(re.sub(r"\W", "", inputs.casefold()))  # Case and punctuation don't make it another.
        if len(inputs_of) > _MAX_LABELS or len(target) > _LONGEST_LABEL:
            return []
    shared = sorted(target for target, own in inputs_of.items() if len(own) == _MIN_INPUTS)
    return shared if 2 * len(shared) >= max(len(inputs_of), 4) else []
