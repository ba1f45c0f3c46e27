"""Train and use T5 models on seqio tasks.

Each public name is imported on first use (PEP 562), so that `import ipu_t5` loads neither torch nor TensorFlow.
"""

import importlib
import os
from typing import TYPE_CHECKING, List

from ipu_t5.config import gin_internals as _gin_internals
from ipu_t5.config import notebooks as _notebooks
from ipu_t5.config.gin_files import parse_gin
from ipu_t5.core import __version__ as __version__
from ipu_t5.core import triton as _triton
from ipu_t5.core.errors import UserError

if TYPE_CHECKING:
    from ipu_t5 import compat
    from ipu_t5 import data as data
    from ipu_t5 import metrics as metrics
    from ipu_t5 import schedules as schedules
    from ipu_t5.attributes.cycle import Cycle
    from ipu_t5.attributes.infilling import Infilling
    from ipu_t5.attributes.judges import Judges
    from ipu_t5.attributes.rewriting import Rewriting
    from ipu_t5.data.add_task import add_attribute_task, add_task, add_unsupervised_task
    from ipu_t5.data.checks.text_policy import TextPolicy
    from ipu_t5.data.dataset import Dataset
    from ipu_t5.decoding.options import Decoding
    from ipu_t5.estimators.distributed.estimator import DistributedEstimator
    from ipu_t5.estimators.interface import Estimator
    from ipu_t5.estimators.ipu.config import IPUConfig
    from ipu_t5.estimators.ipu.estimator import IPUEstimator
    from ipu_t5.estimators.pytorch.estimator import TorchEstimator
    from ipu_t5.inference.inputs import read_texts
    from ipu_t5.inference.prediction import Prediction
    from ipu_t5.inference.text_model import TextModel
    from ipu_t5.model import Model
    from ipu_t5.models.architecture import Architecture
    from ipu_t5.nn.lora import LoRA
    from ipu_t5.optim.optimizers import LAMB, SGD, Adafactor, AdamW
    from ipu_t5.pretrained import load
    from ipu_t5.reports.web_page import write_report
    from ipu_t5.training.add_mixture import add_mixture
    from ipu_t5.training.callbacks import Callback, TrainingRun
    from ipu_t5.training.objective import Objective
    from ipu_t5.training.validation import Validation

__all__ = [
    "LAMB",
    "SGD",
    "Adafactor",
    "AdamW",
    "Architecture",
    "Callback",
    "Cycle",
    "Dataset",
    "Decoding",
    "DistributedEstimator",
    "Estimator",
    "IPUConfig",
    "IPUEstimator",
    "Infilling",
    "Judges",
    "LoRA",
    "Model",
    "Objective",
    "Prediction",
    "Rewriting",
    "TextModel",
    "TextPolicy",
    "TorchEstimator",
    "TrainingRun",
    "UserError",
    "Validation",
    "add_attribute_task",
    "add_mixture",
    "add_task",
    "add_unsupervised_task",
    "compat",
    "load",
    "parse_gin",
    "read_texts",
    "write_report",
]

# The imports under TYPE_CHECKING, as they happen at run time.
_MODULE_OF = {
    "Adafactor": "ipu_t5.optim.optimizers",
    "AdamW": "ipu_t5.optim.optimizers",
    "Architecture": "ipu_t5.models.architecture",
    "Callback": "ipu_t5.training.callbacks",
    "Cycle": "ipu_t5.attributes.cycle",
    "Dataset": "ipu_t5.data.dataset",
    "Decoding": "ipu_t5.decoding.options",
    "DistributedEstimator": "ipu_t5.estimators.distributed.estimator",
    "Estimator": "ipu_t5.estimators.interface",
    "IPUConfig": "ipu_t5.estimators.ipu.config",
    "IPUEstimator": "ipu_t5.estimators.ipu.estimator",
    "Infilling": "ipu_t5.attributes.infilling",
    "Rewriting": "ipu_t5.attributes.rewriting",
    "Judges": "ipu_t5.attributes.judges",
    "LAMB": "ipu_t5.optim.optimizers",
    "LoRA": "ipu_t5.nn.lora",
    "Model": "ipu_t5.model",
    "Objective": "ipu_t5.training.objective",
    "Prediction": "ipu_t5.inference.prediction",
    "SGD": "ipu_t5.optim.optimizers",
    "TextModel": "ipu_t5.inference.text_model",
    "TextPolicy": "ipu_t5.data.checks.text_policy",
    "TorchEstimator": "ipu_t5.estimators.pytorch.estimator",
    "TrainingRun": "ipu_t5.training.callbacks",
    "Validation": "ipu_t5.training.validation",
    "add_attribute_task": "ipu_t5.data.add_task",
    "add_mixture": "ipu_t5.training.add_mixture",
    "add_task": "ipu_t5.data.add_task",
    "add_unsupervised_task": "ipu_t5.data.add_task",
    "load": "ipu_t5.pretrained",
    "read_texts": "ipu_t5.inference.inputs",
    "write_report": "ipu_t5.reports.web_page",
}
# The submodules that the manual reaches as attributes, and what to import for each.
_SUBMODULES = {
    "compat": "ipu_t5.compat",
    "data": "ipu_t5.data.tables",
    "metrics": "ipu_t5.metrics",
    "schedules": "ipu_t5.schedules",
}


def _register_with_gin(name: str) -> None:
    """Registers `Model` and its usual settings, and `name` too if it is one of those that wait until needed."""
    importlib.import_module(_MODULE_OF["Model"])
    from ipu_t5.config import registry

    registry.register(name)


if not TYPE_CHECKING:  # A type checker that saw it would accept any name at all.

    def __getattr__(name: str) -> object:
        if name in _MODULE_OF:
            _register_with_gin(name)
            globals()[name] = getattr(importlib.import_module(_MODULE_OF[name]), name)
        elif name in _SUBMODULES:
            importlib.import_module(_SUBMODULES[name])
            globals()[name] = importlib.import_module(f"{__name__}.{name}")
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]


def __dir__() -> List[str]:
    return sorted({*globals(), *_MODULE_OF, *_SUBMODULES})


# TensorFlow only reads data here, and its errors still arrive as exceptions. It looks at this when it is imported.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
_triton.prevent_llvm_clash()
_gin_internals.on_unknown_selector(_register_with_gin)  # So that plain gin can bind a name that isn't imported yet.
_notebooks.allow_rerunning_cells()
