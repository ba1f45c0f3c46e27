"""Train and use T5 models on seqio tasks."""

import os

from ipu_t5 import compat
from ipu_t5.attributes.cycle import Cycle
from ipu_t5.attributes.infilling import Infilling
from ipu_t5.attributes.judges import Judges
from ipu_t5.config.gin_files import parse_gin
from ipu_t5.config.notebooks import allow_rerunning_cells
from ipu_t5.core import __version__ as __version__
from ipu_t5.core.errors import UserError
from ipu_t5.data.add_task import add_task, add_unsupervised_task
from ipu_t5.data.attribute_texts import add_attribute_task
from ipu_t5.data.checks.audit import TextPolicy
from ipu_t5.decoding.options import Decoding
from ipu_t5.estimators.distributed.estimator import DistributedEstimator
from ipu_t5.estimators.interface import Estimator
from ipu_t5.estimators.ipu.config import IPUConfig
from ipu_t5.estimators.ipu.estimator import IPUEstimator
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.inference.inputs import read_texts
from ipu_t5.inference.text_model import Prediction
from ipu_t5.model import Model
from ipu_t5.models.architecture import Architecture
from ipu_t5.nn.lora import LoRA
from ipu_t5.optim.optimizers import LAMB, SGD, Adafactor, AdamW
from ipu_t5.reports.web_page import write_report
from ipu_t5.training.callbacks import Callback, TrainingRun
from ipu_t5.training.mixtures import add_mixture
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
