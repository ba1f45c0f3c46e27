"""Imports seqio and TensorFlow, quietly and off the GPU. Everything else takes them from here."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import tempfile
from typing import Iterator

__all__ = ["iterating", "no_autograph", "quiet_seqio", "seqio", "tf"]


@contextlib.contextmanager
def _hide_stderr() -> Iterator[None]:
    """Hides what is written to file descriptor 2, unless the block fails.

    TensorFlow's C++ start-up messages ignore every log setting.
    """
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


@contextlib.contextmanager
def quiet_seqio() -> Iterator[None]:
    """Holds back seqio's advice on offline caching and restarts, which doesn't apply to our streams."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def iterating(dataset: tf.data.Dataset) -> Iterator[tf.data.Iterator]:
    """An iterator that can be left half read.

    Garbage collection waits for an iterator's threads while holding the GIL, and so hangs for good if one of them
    is running a Python generator. Pointing it at an empty dataset stops them inside an op, where the GIL is free.
    """
    iterator = iter(dataset)
    try:
        yield iterator
    finally:
        resource = tf.nest.flatten(iterator, expand_composites=True)[0]
        tf.raw_ops.MakeIterator(dataset=tf.data.experimental.to_variant(dataset.take(0)), iterator=resource)


with _hide_stderr():
    import seqio
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # The user's own code has already started TensorFlow.
        tf.config.set_visible_devices([], "GPU")
    tf.constant(0)  # Starts the runtime, which has its own things to say.


# Marks a function with no branch for AutoGraph to rewrite, which makes it quicker to trace.
no_autograph = tf.autograph.experimental.do_not_convert
