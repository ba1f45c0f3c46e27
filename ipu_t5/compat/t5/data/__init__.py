"""Stands in for `t5.data`, which also offers seqio's names from before the two were split."""

from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.t5.data import dataset_providers, postprocessors, preprocessors, utils
from ipu_t5.compat.t5.data.dataset_providers import FunctionTask, TaskRegistry, TextLineTask, TfdsTask, TFExampleTask
from ipu_t5.compat.t5.data.utils import DEFAULT_EXTRA_IDS, get_default_vocabulary, rate_num_examples, rate_unsupervised
from ipu_t5.core.tensorflow import seqio as _seqio

Task = FunctionTask
_FROM_SEQIO = {
    name: value
    for module in (_seqio.dataset_providers, _seqio.utils, _seqio.vocabularies)
    for name, value in vars(module).items()
    if not name.startswith("_") and getattr(value, "__module__", "").startswith("seqio") and name not in globals()
}
globals().update(_FROM_SEQIO)

__all__ = [
    "DEFAULT_EXTRA_IDS",
    "FunctionTask",
    "TFExampleTask",
    "Task",
    "TaskRegistry",
    "TextLineTask",
    "TfdsTask",
    "dataset_providers",
    "get_default_vocabulary",
    "postprocessors",
    "preprocessors",
    "rate_num_examples",
    "rate_unsupervised",
    "utils",
]
__all__.extend(_FROM_SEQIO)
__getattr__ = module_getattr(__name__, {"DEFAULT_SPM_PATH": lambda: utils.DEFAULT_SPM_PATH})
