"""optimum-graphcore's names, for scripts written in the style of Transformers' `Trainer`. See docs/trainer.md.

The package translates. `arguments`, `ipu_config`, `optimization` and `generation` turn a script's settings into ours,
`batches` its data set into batches, and the wrappers its model into a `Workload`. `trainer` then runs the library's own
training loop and estimators on them. `checkpoints`, `resuming` and `saving` keep what it makes.
"""

from __future__ import annotations

from packaging.version import Version

from ipu_t5.trainer.arguments import IPUSeq2SeqTrainingArguments, IPUTrainingArguments
from ipu_t5.trainer.ipu_config import IPUConfig
from ipu_t5.trainer.pipelining import register_model
from ipu_t5.trainer.trainer import IPUSeq2SeqTrainer, IPUTrainer

__all__ = [
    "IPUConfig",
    "IPUSeq2SeqTrainer",
    "IPUSeq2SeqTrainingArguments",
    "IPUTrainer",
    "IPUTrainingArguments",
    "check_min_version",
    "register_model",
]

_FOLLOWED_RELEASE = "0.7.2"


def check_min_version(min_version: str) -> None:
    """Checks a script's demand against the release of optimum-graphcore whose interface this package follows.

    Args:
        min_version: The oldest release that the script works with. One that is too new raises `ImportError`.
    """
    if Version(min_version) > Version(_FOLLOWED_RELEASE):
        raise ImportError(
            f"This script asks for optimum-graphcore {min_version}, and ipu_t5.trainer follows {_FOLLOWED_RELEASE}. "
            "If that is a version of Transformers, import this check from transformers.utils."
        )
