"""Stands in for `t5.data.postprocessors`."""

from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.data.postprocessors import (
    lower_text,
    multirc,
    qa,
    record,
    string_label_to_class_id,
    string_to_float,
    wsc_simple,
)

__all__ = ["lower_text", "multirc", "qa", "record", "string_label_to_class_id", "string_to_float", "wsc_simple"]
__getattr__ = module_getattr(__name__)
