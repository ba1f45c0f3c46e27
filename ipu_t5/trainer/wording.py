"""Errors from the shared loop and estimators, in the terms of the trainer's arguments."""

from __future__ import annotations

import contextlib
from typing import Iterator

from ipu_t5.core.errors import UserError

_PHRASES = {
    "with precision='float32'": "in float32: with fp32 on an IPU, and elsewhere without fp16",
    "precision='float16'": "float16 (leave out fp32)",
    "a smaller micro_batch_size, inference_batch_size, sequence_length or": (
        "a smaller per_device_train_batch_size, per_device_eval_batch_size, padded length or"
    ),
    "optimizer='adamw'": "optim='adamw_torch'",
    "or 'lamb' or 'sgd'": "or lamb=True or optim='sgd'",
    "IPUEstimator(target='rehearsal')": "ipu_target='rehearsal'",
    "IPUEstimator's ipus to match. target=": "n_ipu to match. ipu_target=",
}


@contextlib.contextmanager
def in_trainers_terms() -> Iterator[None]:
    """Also a decorator."""
    try:
        yield
    except UserError as error:
        message = str(error)
        for shared, own in _PHRASES.items():
            message = message.replace(shared, own)
        error.args = (message,)
        raise
