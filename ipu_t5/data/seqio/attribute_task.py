"""`SeqioAttributeTask`: a seqio Task with an `attribute` feature, read as an attribute Task."""

from __future__ import annotations

import itertools
from typing import Any, Iterator, Mapping, Sequence

from ipu_t5.core.errors import first_line
from ipu_t5.core.logging import log, progress_bar
from ipu_t5.core.tensorflow import iterating, no_autograph, seqio, tf
from ipu_t5.data.attribute_sample import SampledSplits
from ipu_t5.data.eval_set import metric_parameters, plain_value
from ipu_t5.data.group_by_attribute import Attribute
from ipu_t5.data.seqio import internals
from ipu_t5.data.seqio.attribute_feature import as_attribute, attribute_tensor, last_stage_with_attribute
from ipu_t5.data.seqio.data_sources import ATTRIBUTE_FEATURE
from ipu_t5.data.seqio.reading import reading_errors
from ipu_t5.data.seqio.task import SeqioTask
from ipu_t5.data.seqio.task_texts import ENDLESS_ROWS, SeqioTexts
from ipu_t5.data.table_task import fingerprint_of
from ipu_t5.data.texts import TaskTexts
from ipu_t5.data.vocabularies import to_seqio
from ipu_t5.tokenizers.vocabulary import Vocabulary

_BLOCK_ROWS = 1000


class SeqioAttributeTask(SeqioTask):
    """A Task's targets, each under its attribute's name. Training streams them, and only a sample is held in memory.

    `done` is the number of its preprocessors that keep the attribute, and the steps `then` follow those. `vocabulary`
    reads targets that have no text.
    """

    attribute_splits: SampledSplits

    def __init__(self, task: SeqioTask, done: int, then: Sequence[internals.Preprocessor], vocabulary: Vocabulary):
        vars(self).update(vars(task))
        self._task = internals.with_preprocessors(task._task, then, after=done)
        self._vocabulary = vocabulary
        self.attribute_splits = SampledSplits(self.name, self.splits, self._rows)
        self.template = None
        self.label_words = ()
        self.hides_spans = False

    def for_model(self, vocabulary: Vocabulary, lengths: Mapping[str, int] | None = None) -> seqio.Task:
        task = super().for_model(vocabulary, lengths)
        features = task.output_features
        encode = to_seqio(vocabulary).encode_tf

        def with_eos(ids: tf.Tensor, name: str) -> tf.Tensor:
            dtype = features.get(name, features["targets"]).dtype
            ids = tf.cast(ids, tf.int32)[: lengths[name] - 1 if lengths else None]
            return tf.cast(tf.concat([ids, [vocabulary.eos_id]], 0), dtype)

        @no_autograph
        def under_its_name(row: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            attribute = attribute_tensor(row)
            name = attribute if attribute.dtype == tf.string else tf.strings.as_string(attribute)
            ids = tf.cast(row["targets"], tf.int32)
            for index in vocabulary.control_ids - set(vocabulary.start_ids) - {vocabulary.unk_id}:
                ids = tf.boolean_mask(ids, tf.not_equal(ids, index))  # CAE-T5 pads its targets on the left.
            texts = {"inputs": with_eos(encode(name), "inputs"), "targets": with_eos(ids, "targets")}
            return {**row, **texts, "inputs_pretokenized": name}

        def name_rows(dataset: tf.data.Dataset) -> tf.data.Dataset:
            return dataset.map(under_its_name)

        return internals.with_preprocessors(task, [name_rows], after=len(task.preprocessors))

    def features_without_eos(self, split: str, vocabulary: Vocabulary) -> list[str]:
        return []

    def fingerprint(self, split: str) -> str:
        texts = self.attribute_splits.texts(split)  # What a recipe has fitted to them mustn't outlive them.
        return fingerprint_of([super().fingerprint(split), *((name, sorted(own)) for name, own in texts.items())])

    def texts(
        self, split: str, vocabulary: Vocabulary, lengths: Mapping[str, int], limit: int | None = None
    ) -> TaskTexts:
        texts = _TextsAndNames(self.for_model(vocabulary), split, lengths, limit)
        texts.names = list(map(str, self.attribute_splits.counts(split)))
        return texts

    def attribute_counts(self, split: str, vocabulary: Vocabulary, limit: int | None = None) -> Mapping[Attribute, int]:
        return self.attribute_splits.counts(split)

    def rewrite_metrics(
        self, attributes: Sequence[Attribute], sources: Sequence[str], rewrites: Sequence[str]
    ) -> dict[str, Any]:
        """As in CAE-T5, the sources are the targets. A metric that wants more than the two texts is left out."""
        rows = [
            {ATTRIBUTE_FEATURE: name, "inputs_pretokenized": text.encode(), "targets_pretokenized": text.encode()}
            for name, text in zip(attributes, sources)
        ]
        metrics: dict[str, Any] = {}
        of_texts = [each for each in self._task.metric_fns if metric_parameters(each) == ("targets", "predictions")]
        if len(of_texts) < len(self._task.metric_objs):
            log.warning(f"Of the metrics of {self.name!r}, only functions of (targets, predictions) judge rewrites.")
        for metric in of_texts:
            try:
                targets, predictions = (
                    [
                        self._task.postprocess_fn(text, example=row, is_target=is_target)
                        for text, row in zip(texts, rows)
                    ]
                    for texts, is_target in ((sources, True), (rewrites, False))
                )
                metrics.update({name: plain_value(value) for name, value in metric(targets, predictions).items()})
            except Exception as error:  # It was written for another kind of output, and mustn't cost the other scores.
                log.warning(f"Leaving out a metric of {self.name!r}, which fails on rewrites: {first_line(error)}")
        return metrics

    def _rows(self, split: str) -> Iterator[tuple[Attribute, str]]:
        stage = last_stage_with_attribute(super().for_model(self._vocabulary), split)
        with reading_errors(self.name, split):
            if stage is None:
                raise ValueError(
                    f"its examples lack the {ATTRIBUTE_FEATURE!r} or the targets that another split's have."
                )
            spec = stage.rows.element_spec.get("targets_pretokenized")
            has_text = spec is not None and spec.dtype == tf.string and spec.shape.rank == 0

            @no_autograph
            def pair(row: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
                ids = tf.strings.as_string(tf.cast(row["targets"], tf.int32))
                text = row["targets_pretokenized"] if has_text else tf.strings.reduce_join(ids, separator=" ")
                return attribute_tensor(row), text

            dataset = stage.rows.take(ENDLESS_ROWS if stage.may_be_endless else -1).map(pair).batch(_BLOCK_ROWS)
            with iterating(dataset) as blocks:
                for names, texts in progress_bar(iterable=blocks, desc=f"Reading {self.name}", leave=False, delay=2):
                    for name, text in zip(names.numpy().tolist(), texts.numpy().tolist()):
                        yield (
                            as_attribute(name),
                            (
                                text.decode(errors="replace")
                                if has_text
                                else self._vocabulary.decode(map(int, text.split()))
                            ),
                        )


class _TextsAndNames(SeqioTexts):
    """The Task's texts with its attributes' names, whose characters the vocabulary needs too."""

    names: Sequence[str] = ()

    def untokenized(self) -> Iterator[Sequence[str]]:
        targets = (("", target) for _, target in super().untokenized())
        return itertools.chain(((name, name) for name in self.names), targets)
