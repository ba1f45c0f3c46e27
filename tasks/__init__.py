"""The built-in Tasks. Importing `ipu_t5.tasks` registers them with seqio, and reads no data."""

from __future__ import annotations

import functools
from typing import Callable

from ipu_t5.data import dates, registry
from ipu_t5.data.dataset import TableProvider
from ipu_t5.tasks import paradetox, yelp


def register() -> None:
    """Registers each built-in Task whose name is free, so that a user's own Task of that name wins.

    Without seqio, there are only those that don't need it.
    """
    is_missing = registry.load_seqio()
    makers: dict[str, Callable[[], TableProvider]] = {dates.NAME: dates.Dates, yelp.NAME: yelp.Yelp}
    makers.update({name: functools.partial(paradetox.ParaDetox, name) for name in paradetox.NAMES})
    for name, make in makers.items():
        if not registry.is_registered(name):
            registry.register(make())
    if not is_missing:
        from ipu_t5.tasks import cnn_dailymail, dpr, glue, mixtures, squad, super_glue, unsupervised, wmt

        for module in (glue, super_glue, dpr, squad, cnn_dailymail, wmt, unsupervised, mixtures):
            module.register()


register()
