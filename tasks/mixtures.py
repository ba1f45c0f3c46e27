"""The T5 library's GLUE and SuperGLUE mixtures. Their rates are the published sizes, whatever data is on disk."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Mapping

from ipu_t5.core.errors import NotFoundError
from ipu_t5.core.logging import log
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data.seqio.data_sources import PublicSource, is_registered
from ipu_t5.tasks import dpr


def _dpr_rate(task: seqio.Task) -> float:
    """DPR's rate, or 0 if it can't be had. It isn't in SuperGLUE's download, and is under 1% of the mixture."""
    is_missing = isinstance(task.source, PublicSource) and not task.source.is_available_offline("train")
    return 0 if is_missing and not _can_download(task) else 1322


@functools.lru_cache(maxsize=1)
def _can_download(task: seqio.Task) -> bool:
    try:
        return bool(task.num_input_examples("train"))
    except NotFoundError as error:
        log.warning(f"Leaving {task.name!r} out of the mixture. {error}")
        return False


# A rate of 0 marks a Task that is only evaluated. T5 left WNLI out, and learned pronouns from WSC and DPR.
_GLUE = {
    "glue_cola_v002": 8551,
    "glue_sst2_v002": 67349,
    "glue_mrpc_v002": 3668,
    "glue_qqp_v002": 363849,
    "glue_stsb_v002": 5749,
    "glue_mnli_v002": 392702,
    "glue_qnli_v002": 104743,
    "glue_rte_v002": 2490,
    "glue_mnli_matched_v002": 0,
    "glue_mnli_mismatched_v002": 0,
    "glue_ax_v002": 0,
}
_SUPER_GLUE = {
    "super_glue_boolq_v102": 9427,
    "super_glue_cb_v102": 250,
    "super_glue_copa_v102": 400,
    "super_glue_multirc_v102": 27243,
    "super_glue_record_v102": 138854,
    "super_glue_rte_v102": 2490,
    "super_glue_wic_v102": 5428,
    "super_glue_wsc_v102_simple_train": 259,
    dpr.NAME: _dpr_rate,
    "super_glue_wsc_v102_simple_eval": 0,
    "super_glue_axb_v102": 0,
    "super_glue_axg_v102": 0,
}
_MIXTURES: Mapping[str, Mapping[str, Any]] = {
    "glue_proportional": _GLUE,
    "glue_v002_proportional": _GLUE,
    "glue_mnli_and_dev_v002": {name: 1 for name in _GLUE if "mnli" in name},
    "super_glue_proportional": _SUPER_GLUE,
    "super_glue_v102_proportional": _SUPER_GLUE,
    "wsc_dpr_simple_proportional": {name: rate for name, rate in _SUPER_GLUE.items() if "simple" in name},
}


def register() -> None:
    for name, rates in _MIXTURES.items():
        if not is_registered(name):
            # A user's Task may have taken a member's name, with features that can't be mixed with the others'.
            with contextlib.suppress(ValueError):
                seqio.MixtureRegistry.add_provider(name, seqio.Mixture(name, list(rates.items())))
