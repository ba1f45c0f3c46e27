"""Stands in for `t5.evaluation`."""

from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.t5.evaluation import metrics

__all__ = ["metrics"]
__getattr__ = module_getattr(__name__)
