"""Stands in for the T5 library's package."""

from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.t5 import data, evaluation, models

__version__ = "0.9.4"  # The release whose interface this follows.
__all__ = ["data", "evaluation", "models"]
__getattr__ = module_getattr(__name__)
