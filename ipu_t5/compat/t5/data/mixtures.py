"""Stands in for `t5.data.mixtures`. Importing it registers the built-in Tasks and Mixtures."""

import contextlib

from ipu_t5 import tasks as _built_in
from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.t5.data import MixtureRegistry, TaskRegistry, rate_num_examples
from ipu_t5.data.seqio.data_sources import is_registered

__all__ = ["MixtureRegistry", "TaskRegistry"]
__getattr__ = module_getattr(__name__)

_TRANSLATION = ["wmt_t2t_ende_v003", "wmt15_enfr_v003"]
# These are here, not among the built-in ones, because gin can configure `rate_num_examples`.
_LARGE = {
    "large_translation_equal": (_TRANSLATION, 1.0),
    "large_supervised_equal": ([*_TRANSLATION, "cnn_dailymail_v002"], 1.0),
    "large_supervised_proportional": ([*_TRANSLATION, "cnn_dailymail_v002"], rate_num_examples),
}

_built_in.register()
for _name, (_members, _rate) in _LARGE.items():
    if not is_registered(_name):
        # A user's Task may have taken a member's name, with features that can't be mixed with the others'.
        with contextlib.suppress(ValueError):
            MixtureRegistry.add(_name, _members, default_rate=_rate)
