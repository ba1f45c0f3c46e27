"""Train and use T5 models on seqio tasks."""

import os

from ipu_t5 import compat
from ipu_t5.attributes.cycle import Cycle
from ipu_t5.attributes.infilling import Infilling
from ipu_t5.attributes.judges import Judges
from ipu_t5.configuration.files import parse_gin
from ipu_t5.configuration.notebooks import allow_rerunning_cells
from ipu_t5.data.attribute_texts import add_attribute_task
from ipu_t5.data.mixtures import add_mixture
from ipu_t5.data.unsupervised import add_unsupervised_task
from ipu_t5.data.user_tasks import add_task
from ipu_t5.errors import UserError
from ipu_t5.estimators import DistributedEstimator, Estimator, IPUConfig, IPUEstimator, TorchEstimator
from ipu_t5.evaluation.loaded_model import Prediction
from ipu_t5.evaluation.texts import read_texts
from ipu_t5.inspection.audit import TextPolicy
from ipu_t5.model import Model
from ipu_t5.network.architecture import Architecture
from ipu_t5.network.lora import LoRA
from ipu_t5.optimizers import LAMB, SGD, Adafactor, AdamW
from ipu_t5.reports.page import write_report
from ipu_t5.training.callbacks import Callback, TrainingRun
from ipu_t5.training.objective import Objective
from ipu_t5.training.validation import Validation

__version__ = "0.1.0"
__all__ = [
    "LAMB",
    "SGD",
    "Adafactor",
    "AdamW",
    "Architecture",
    "Callback",
    "Cycle",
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
    "parse_gin",
    "read_texts",
    "write_report",
]

# TensorFlow only reads data here, and its errors still arrive as exceptions. It looks at this when it is imported.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
allow_rerunning_cells()
