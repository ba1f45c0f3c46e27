"""Every use of the private members of seqio and of `tf.data`.

This is the module to check before widening seqio's versions in requirements/. The copies of a Task are made with
`copy.copy`, since `Task.replace` would lose a subclass's behaviour.
"""

from __future__ import annotations

import copy
import inspect
from typing import Any, Callable, Iterator, Mapping, Sequence

from ipu_t5.core.tensorflow import seqio, tf

Preprocessor = Callable[..., tf.data.Dataset]
DatasetFn = Callable[..., tf.data.Dataset]
SampleFn = Callable[[Sequence[tf.data.Dataset], Sequence[float], int], tf.data.Dataset]  # (datasets, rates, seed)

_PYTHON_OPS = {"GeneratorDataset", "PyFunc", "PyFuncStateless", "EagerPyFunc"}
_ELEMENTWISE_STAGES = {
    "DatasetV1Adapter",
    "FilterDataset",
    "MapDataset",
    "OptionsDataset",
    "ParallelMapDataset",
    "PrefetchDataset",
    # seqio gives a map its seeds by zipping random numbers.
    "RandomDataset",
    "RandomDatasetV1",
    "RandomDatasetV2",
    "ZipDataset",
}


def with_source(task: seqio.Task, source: seqio.DataSource) -> seqio.Task:
    """A copy of the Task that reads another source."""
    changed = copy.copy(task)
    changed._source = source
    return changed


def with_features(task: seqio.Task, output_features: Mapping[str, seqio.Feature]) -> seqio.Task:
    """A copy of the Task with other output features."""
    changed = copy.copy(task)
    changed._output_features = output_features
    return changed


def with_preprocessors(task: seqio.Task, preprocessors: Sequence[Preprocessor], after: int = 0) -> seqio.Task:
    """A copy of the Task with other preprocessors `after` so many of its own. It keeps a cache that is among those."""
    changed = copy.copy(task)
    steps = (step for step in preprocessors if not isinstance(step, seqio.CacheDatasetPlaceholder))
    changed.preprocessors = (*task.preprocessors[:after], *steps)
    if after <= cache_step_index(task):
        changed._cache_step_idx = None
        changed._cache_dataset_placerholder = None  # seqio's spelling.
    return changed


def postprocessor(task: seqio.Task) -> Callable[..., Any] | None:
    """The `postprocess_fn` that the Task was given."""
    return task._postprocess_fn


def metric_functions(task: seqio.Task) -> Sequence[Callable[..., Any]]:
    """The `metric_fns` that the Task was given, before seqio has checked them."""
    return task._metric_fn_constructor_args


def with_postprocessor(task: seqio.Task, postprocess_fn: Callable[..., Any]) -> seqio.Task:
    """A copy of the Task with another `postprocess_fn`."""
    changed = copy.copy(task)
    changed._postprocess_fn = postprocess_fn
    return changed


def apply_preprocessor(
    task: seqio.Task, preprocessor: Preprocessor, dataset: tf.data.Dataset, lengths: Mapping[str, int]
) -> tf.data.Dataset:
    """Runs one preprocessor as the Task would, giving it `sequence_length` and `output_features` if it takes them."""
    if isinstance(preprocessor, seqio.CacheDatasetPlaceholder):
        return dataset
    return task._preprocess_dataset(dataset, [preprocessor], sequence_length=dict(lengths))


def overrides_reading(task: seqio.Task) -> bool:
    """Whether the Task is of a subclass that reads or preprocesses in its own way."""
    methods = ("get_dataset", "preprocess_precache", "preprocess_postcache", "_preprocess_dataset")
    return any(getattr(type(task), name) is not getattr(seqio.Task, name) for name in methods)


def cache_step_index(task: seqio.Task) -> int:
    """The number of preprocessors before the Task's `CacheDatasetPlaceholder`, or 0 if it has none."""
    return task._cache_step_idx or 0


def cached_source(task: seqio.Task, split: str) -> seqio.DataSource:
    """The source that reads the Task's offline cache."""
    return task._get_cached_source(split)


def dataset_fn(source: seqio.DataSource) -> DatasetFn | None:
    """The function of a `FunctionDataSource`. Other sources have none."""
    return source._dataset_fn if isinstance(source, seqio.FunctionDataSource) else None


def with_dataset_fn(source: seqio.FunctionDataSource, function: DatasetFn) -> seqio.FunctionDataSource:
    """A copy of the source that calls another function."""
    changed = copy.copy(source)
    changed._dataset_fn = function
    return changed


def custom_sample_fn(provider: seqio.Task | seqio.Mixture) -> SampleFn | None:
    """A Mixture's way of drawing from its Tasks, if it isn't seqio's default."""
    default = inspect.signature(seqio.Mixture).parameters["sample_fn"].default
    sample_fn = getattr(provider, "_sample_fn", default)
    return None if sample_fn is default else sample_fn


def overrides_mixing(mixture: seqio.Mixture) -> bool:
    """Whether the Mixture is of a subclass that reads or weighs its Tasks in its own way."""
    methods = (
        name for name in ("get_dataset", "get_task_dataset", "_get_all_mixing_rates") if name in vars(seqio.Mixture)
    )
    return any(getattr(type(mixture), name) is not getattr(seqio.Mixture, name) for name in methods)


def with_tasks(mixture: seqio.Mixture, tasks: Mapping[str, seqio.Task]) -> seqio.Mixture:
    """A copy of the Mixture that has these Tasks in place of those with their names, however they are nested."""
    changed = copy.copy(mixture)
    changed._tasks = [tasks.get(task.name, task) for task in mixture._tasks]
    changed._sub_mixtures = [with_tasks(inner, tasks) for inner in mixture._sub_mixtures]
    changed._task_map = {member.name: member for member in (*changed._tasks, *changed._sub_mixtures)}
    return changed


class LazyRateMixture(seqio.Mixture):
    """A Mixture whose rates are all functions. For a member that is a Mixture, seqio's own takes only a number."""

    def _get_submixture_rate(self, mix: seqio.Mixture) -> float:
        return self.rate_per_task_name[mix.name](mix)


def without_final_prefetch(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The dataset before the prefetch that `Task.get_dataset` ends in."""
    return dataset._input_dataset if type(dataset).__name__.endswith("PrefetchDataset") else dataset


def is_elementwise(before: tf.data.Dataset, after: tf.data.Dataset) -> bool:
    """Whether the stages from `before` to `after` take each row alone, so that the rows' order doesn't matter."""
    earlier = set(map(id, _stages(before)))
    added = (stage for stage in _stages(after) if id(stage) not in earlier)
    return all(type(stage).__name__.lstrip("_") in _ELEMENTWISE_STAGES for stage in added)


def runs_python(dataset: tf.data.Dataset) -> bool:
    """Whether any stage calls back into Python, as a generator does."""
    graphs = [function.function.graph.as_graph_def() for stage in _stages(dataset) for function in stage._functions()]
    bodies = [body for graph in graphs for body in (graph.node, *(each.node_def for each in graph.library.function))]
    return any(node.op in _PYTHON_OPS for body in bodies for node in body)


def _stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for earlier in dataset._inputs():
        yield from _stages(earlier)
