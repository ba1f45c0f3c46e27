"""The built-in Tasks. Importing `ipu_t5.tasks` registers them with seqio, and reads no data."""

from __future__ import annotations

from ipu_t5.tasks import cnn_dailymail, dates, dpr, glue, mixtures, squad, super_glue, unsupervised, wmt, yelp


def register() -> None:
    """Registers each built-in Task whose name is free, so that a user's own Task of that name wins."""
    for module in (dates, glue, super_glue, dpr, squad, cnn_dailymail, wmt, yelp, unsupervised, mixtures):
        module.register()


register()
