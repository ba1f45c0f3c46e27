"""Stands in for `t5.data.dataset_providers`: seqio Tasks in the older style, with `text_preprocessor=`."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.t5.data.utils import DEFAULT_EXTRA_IDS, get_default_vocabulary
from ipu_t5.core.errors import UserError
from ipu_t5.core.tensorflow import seqio, tf

__all__ = ["FunctionTask", "TFExampleTask", "TaskRegistry", "TextLineTask", "TfdsTask"]
__getattr__ = module_getattr(__name__)


class FunctionTask(seqio.Task):
    """A Task whose examples come from a function.

    `text_preprocessor` runs before tokenizing, and `token_preprocessor` after. Each may be a list.
    """

    def __init__(
        self,
        name: str,
        dataset_fn: Callable[..., Any] | None,
        splits: Sequence[str] | None,
        text_preprocessor: Any,
        metric_fns: Sequence[Callable[..., Any]] | None = None,
        postprocess_fn: Any = None,
        token_preprocessor: Any = None,
        output_features: Any = None,
        num_input_examples: Mapping[str, int] | None = None,
        supports_caching: bool = True,
        shuffle_buffer_size: int | None = 1000,
        source: seqio.DataSource | None = None,
        sentencepiece_model_path: str | None = None,
    ):
        if (dataset_fn is None) == (source is None):
            raise UserError(f"The Task {name!r} needs either dataset_fn or source, and not both.")
        steps = [
            *_listed(text_preprocessor),
            seqio.preprocessors.tokenize,
            *([seqio.CacheDatasetPlaceholder()] if supports_caching else []),
            *_listed(token_preprocessor),
            seqio.preprocessors.append_eos_after_trim,
        ]
        super().__init__(
            name,
            source or seqio.FunctionDataSource(dataset_fn, splits, num_input_examples),
            output_features=_features(output_features, sentencepiece_model_path),
            preprocessors=steps,
            postprocess_fn=_chained(postprocess_fn) if isinstance(postprocess_fn, (list, tuple)) else postprocess_fn,
            metric_fns=metric_fns,
            shuffle_buffer_size=shuffle_buffer_size,
        )


class TfdsTask(FunctionTask):
    """A Task whose examples come from TensorFlow Datasets."""

    def __init__(
        self,
        name: str,
        tfds_name: str,
        text_preprocessor: Any,
        metric_fns: Sequence[Callable[..., Any]] | None,
        tfds_data_dir: str | None = None,
        splits: Any = None,
        **task_kwargs: Any,
    ):
        source = seqio.TfdsDataSource(tfds_name=tfds_name, tfds_data_dir=tfds_data_dir, splits=splits)
        super().__init__(name, None, None, text_preprocessor, metric_fns, source=source, **task_kwargs)


class TextLineTask(FunctionTask):
    """A Task whose examples are the lines of text files."""

    def __init__(
        self,
        name: str,
        split_to_filepattern: Mapping[str, Any],
        text_preprocessor: Any,
        metric_fns: Sequence[Callable[..., Any]] | None,
        skip_header_lines: int = 0,
        **task_kwargs: Any,
    ):
        sizes = task_kwargs.pop("num_input_examples", None)
        source = seqio.TextLineDataSource(split_to_filepattern, skip_header_lines, sizes)
        super().__init__(name, None, None, text_preprocessor, metric_fns, source=source, **task_kwargs)


class TFExampleTask(FunctionTask):
    """A Task whose examples are `tf.train.Example` records in files."""

    def __init__(
        self,
        name: str,
        split_to_filepattern: Mapping[str, Any],
        feature_description: Mapping[str, Any],
        text_preprocessor: Any,
        metric_fns: Sequence[Callable[..., Any]] | None,
        reader: Any = tf.data.TFRecordDataset,
        **task_kwargs: Any,
    ):
        sizes = task_kwargs.pop("num_input_examples", None)
        source = seqio.TFExampleDataSource(split_to_filepattern, feature_description, reader, sizes)
        super().__init__(name, None, None, text_preprocessor, metric_fns, source=source, **task_kwargs)


class TaskRegistry(seqio.TaskRegistry):
    """The same registry as seqio's, with the older `add`."""

    @classmethod
    def add(cls, name: str, task_cls: type[seqio.Task] | None = None, **kwargs: Any) -> seqio.Task:
        in_seqios_style = "source" in kwargs and "text_preprocessor" not in kwargs
        task = (task_cls or (seqio.Task if in_seqios_style else FunctionTask))(name, **kwargs)
        seqio.TaskRegistry.add_provider(name, task)
        return task


def _listed(functions: Any) -> list[Any]:
    if isinstance(functions, (list, tuple)):
        return list(functions)
    return [functions] if functions else []


def _chained(postprocessors: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    def postprocess(value: Any, **context: Any) -> Any:
        for function in postprocessors:
            value = function(value, **context)
        return value

    return postprocess


def _features(given: Any, pieces: str | None) -> Mapping[str, seqio.Feature]:
    """A Task's output features, from a mapping, one feature for both sides, a list of names, or None."""
    if isinstance(given, Mapping):
        return given
    if isinstance(given, seqio.Feature):
        return {"inputs": given, "targets": given}
    vocabulary = seqio.SentencePieceVocabulary(pieces, DEFAULT_EXTRA_IDS) if pieces else get_default_vocabulary()
    return dict.fromkeys(given or ("inputs", "targets"), seqio.Feature(vocabulary))
