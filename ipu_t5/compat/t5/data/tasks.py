"""Stands in for `t5.data.tasks`. Importing it registers the built-in Tasks and Mixtures."""

from ipu_t5 import tasks as _built_in
from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.t5.data import MixtureRegistry, TaskRegistry

__all__ = ["MixtureRegistry", "TaskRegistry"]
__getattr__ = module_getattr(__name__)

_built_in.register()
