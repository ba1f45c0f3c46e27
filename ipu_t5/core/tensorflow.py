"""Imports seqio and TensorFlow, quietly and off the GPU. Everything else takes them from here."""

from __future__ import annotations

import contextlib
import contextvars
import importlib.metadata
import logging
import os
import random
import sys
import tempfile
import threading
from typing import Any, Iterator

import numpy as np

from ipu_t5.core.errors import NotInstalledError, UserError

__all__ = ["building_dataset", "eagerly", "is_graph_mode", "iterating", "no_autograph", "quiet_seqio", "seqio", "tf"]

_IS_QUIET = contextvars.ContextVar("is_quiet", default=False)
_IS_BUILDING = contextvars.ContextVar("is_building", default=False)
_BUILDING_LOCK = threading.RLock()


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
    with _turned_on(_IS_QUIET):
        yield


class _EagerBlocks(threading.local):
    """A thread's open `eagerly` blocks. Generators leave theirs in any order, so the last one out restores the mode."""

    def __init__(self) -> None:
        self.count = 0
        self.mode = contextlib.ExitStack()


_EAGER_BLOCKS = _EagerBlocks()


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Runs TensorFlow eagerly in this thread, even after `tf.disable_v2_behavior()`, and then as the user had it."""
    if not (tf.executing_eagerly() or tf.inside_function()):
        _EAGER_BLOCKS.mode.enter_context(context.eager_mode())
    blocks, thread = vars(_EAGER_BLOCKS), threading.get_ident()  # The garbage collector may end it in another thread.
    blocks["count"] += 1
    try:
        yield
    finally:
        blocks["count"] -= 1
        if not blocks["count"] and threading.get_ident() == thread:
            blocks["mode"].close()


def is_graph_mode() -> bool:
    """Whether the user has turned eager execution off, and this isn't within `eagerly`, traced or not."""
    return context.default_execution_mode == context.GRAPH_MODE and not _EAGER_BLOCKS.count


@contextlib.contextmanager
def building_dataset() -> Iterator[None]:
    """The context for building a dataset, quietly, whose order then depends only on the seeds that it is given.

    seqio counts out its seeds in a global variable, so threads take turns. Read the dataset after the block.
    """
    with _BUILDING_LOCK, _turned_on(_IS_BUILDING), quiet_seqio(), eagerly():
        yield


@contextlib.contextmanager
def _turned_on(flag: contextvars.ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def _seeds_of_op(op_seed: Any) -> tuple[Any, Any]:
    """TensorFlow's `get_seed`, which pairs an op's seed with that of `tf.random.set_seed`, less the latter if building.

    That seed is the user's, and the whole process's, so it can't be unset for a while instead.
    """
    if op_seed is None or not _IS_BUILDING.get():
        return _tensorflows_seeds_of_op(op_seed)
    return random_seed.DEFAULT_GRAPH_SEED, op_seed % (2**31 - 1)


@contextlib.contextmanager
def iterating(dataset: tf.data.Dataset) -> Iterator[tf.data.Iterator]:
    """An iterator that can be left half read. Read it `eagerly`.

    Garbage collection waits for an iterator's threads while holding the GIL, and so hangs for good if one of them
    is running a Python generator. Pointing it at an empty dataset stops them inside an op, where the GIL is free.
    """
    with eagerly():
        iterator = iter(dataset)
    try:
        yield iterator
    finally:
        with eagerly():
            resource = tf.nest.flatten(iterator, expand_composites=True)[0]
            tf.raw_ops.MakeIterator(dataset=tf.data.experimental.to_variant(dataset.take(0)), iterator=resource)


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Puts back the user's generators. TensorFlow imports JAX and rich, which draw from them as they load."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def _explaining_absence() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if sys.platform == "win32":
            remedy = "seqio's tensorflow-text has no wheels for Windows. Use WSL, or give your files to ipu_t5.Dataset."
        else:
            remedy = "Run `pip install seqio`, or give your files to ipu_t5.Dataset, which needs neither."
        raise NotInstalledError(
            f"This needs seqio and TensorFlow, and {error.name} isn't installed. {remedy}"
        ) from None


def _check_tensorflow_text() -> None:
    """Explains the linker's error from a tensorflow-text that was built for another release of TensorFlow."""
    try:
        importlib.import_module("tensorflow_text")
    except Exception as error:
        found = next(iter(importlib.metadata.distributions(name="tensorflow_text")), None)
        if found is None or _series(found.version) == _series(tf.__version__):
            raise
        raise UserError(
            f"tensorflow-text {found.version} wasn't built for TensorFlow {tf.__version__}, so seqio can't load. "
            f'Run `pip install "tensorflow-text=={_series(tf.__version__)}"`, or if there is no such release, '
            f'`pip install "tensorflow=={_series(found.version)}"`. Then start Python again.'
        ) from error


def _series(version: str) -> str:
    """2.19.1 -> 2.19.*"""
    return ".".join([*version.split(".")[:2], "*"])


with _explaining_absence(), _hide_stderr(), _keeping_random_state():
    import tensorflow as tf
    from tensorflow.python.eager import context
    from tensorflow.python.framework import random_seed

    _check_tensorflow_text()
    import seqio

    with contextlib.suppress(RuntimeError):  # The user's own code has already started TensorFlow.
        tf.config.set_visible_devices([], "GPU")
    tf.constant(0)  # Starts the runtime, which has its own things to say.

_tensorflows_seeds_of_op, random_seed.get_seed = random_seed.get_seed, _seeds_of_op
logging.getLogger("absl").addFilter(lambda record: record.levelno >= logging.ERROR or not _IS_QUIET.get())

# Marks a function with no branch for AutoGraph to rewrite, which makes it quicker to trace.
no_autograph = tf.autograph.experimental.do_not_convert
