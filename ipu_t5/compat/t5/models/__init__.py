"""Stands in for `t5.models`."""

from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.t5.models import hf_model, mtf_model
from ipu_t5.compat.t5.models.hf_model import HfPyTorchModel
from ipu_t5.compat.t5.models.mtf_model import MtfModel

__all__ = ["HfPyTorchModel", "MtfModel", "hf_model", "mtf_model"]
__getattr__ = module_getattr(__name__)
