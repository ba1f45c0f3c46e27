"""`Service`: a model that many requests use at once, each in a thread of its own, within a bounded queue."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, AsyncIterator, Callable, Iterable, Sequence, TypeVar

from ipu_t5.core.checks import UNSET
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import silenced
from ipu_t5.core.setting_names import renamed_settings
from ipu_t5.data.checks.text_policy import Auditor
from ipu_t5.data.tables.templates import Template
from ipu_t5.decoding.kv_cache.paged import pages_for
from ipu_t5.estimators.pytorch.predictor import TorchPredictor
from ipu_t5.inference.text_model import TextModel
from ipu_t5.serving.batching import Batchers, RequestPredictor
from ipu_t5.serving.limits import Limits
from ipu_t5.serving.metrics import Metrics

Item = TypeVar("Item")

_API_NAMES = {"max_length": "max_tokens", "n_best": "n", "json_schema": "response_format"}


class QueueFullError(Exception):
    """A request for which there is no room now."""


class ModelRequest:
    """One request's use of the model. It has an ordinary `TextModel`, whose searches are batched with the others'.

    Attributes:
        input_tokens: Those of the inputs that it has counted, as far as the model reads them.
        truncated_tokens: The rest of them, which the model's `sequence_length` cuts off.
    """

    def __init__(self, model: TextModel, batchers: Batchers, limits: Limits):
        self.predictor = predictor = RequestPredictor(batchers)
        auditor = Auditor(model.runner.auditor.policy)  # The model's own would remember each message.
        runner = dataclasses.replace(model.runner, make_predictor=lambda _: predictor, auditor=auditor)
        self.model = TextModel(runner, model.rewriter)
        self.input_tokens = self.truncated_tokens = 0
        self._limits = limits

    def read_inputs(self, texts: Sequence[Any], template: str | None) -> list[str]:
        """Texts or rows in the model's template, or in this one, once they have been counted."""
        filled = self.model.read_inputs(texts, UNSET if template is None else template)
        self.count_inputs(filled)
        return filled

    def count_inputs(self, texts: Sequence[str]) -> None:
        """Adds them to the usage, or refuses one that is past the limit."""
        runner = self.model.runner
        lengths = runner.vocabulary.lengths(texts)
        self._limits.check_lengths(lengths)
        cut = runner.lengths.inputs if runner.config.sequence_length and not self.model.rewriter else math.inf
        truncated = int(sum(max(0, length - cut) for length in lengths))
        self.truncated_tokens += truncated
        self.input_tokens += sum(lengths) - truncated

    def usage(self, completion_tokens: int | None = None) -> dict[str, int]:
        usage = {"prompt_tokens": self.input_tokens, "total_tokens": self.input_tokens + (completion_tokens or 0)}
        if completion_tokens is not None:
            usage["completion_tokens"] = completion_tokens
        if self.truncated_tokens:
            usage["truncated_tokens"] = self.truncated_tokens
        return usage


class Service:
    """A model, its batchers and its queue. Only the event loop's thread may call `start`."""

    def __init__(self, model: TextModel, name: str, limits: Limits):
        predictor = model.runner.predictor
        if not isinstance(predictor, TorchPredictor):
            raise UserError("A server runs on a CPU or one GPU. Give it a TorchEstimator, and start one for each GPU.")
        search = model.runner.search_config({})  # It refuses a model whose own settings can't be followed.
        model.runner.prompts([], search, 0, [])  # And one whose constraint can't be enforced here.
        longest = limits.max_tokens
        pages = max(pages_for(longest, search.beams, search.max_length), pages_for(longest, 1, longest))
        self.model, self.name, self.limits = model, name, limits
        self.batchers = Batchers(predictor, pages)
        self.metrics = Metrics()
        self.metrics.queue_depth.set_function(lambda: self._queued)
        self.metrics.searches.set_function(lambda: self.batchers.searches)
        self._threads = ThreadPoolExecutor(limits.max_queue, "ipu_t5 request")
        self._queued = 0

    @cached_property
    def templates(self) -> list[Template]:
        """The forms of the model's inputs. Plain text is "{0}"."""
        columns = self.model.runner.config.templates or [None]
        return [Template("{0}" if column is None else column, "inputs") for column in columns]

    @property
    def takes_instructions(self) -> bool:
        """Whether it takes any text, as Flan-T5 does, and not a template's fields or a text to classify or rewrite."""
        is_plain = any(each.has_one_field and not "".join(each.literals) for each in self.templates)
        return is_plain and not self.model.runner.config.labels and not self.model.rewriter

    def start(self, inputs: int, work: Callable[[ModelRequest], Iterable[Item]]) -> AsyncIterator[Item]:
        """Runs a request's `work` in a thread, and returns what that yields. It is cancelled when this task ends."""
        self.limits.check_inputs(inputs)
        inputs = max(inputs, 1)
        if self._queued + inputs > self.limits.max_queue:
            raise QueueFullError(f"The server's queue of {self.limits.max_queue:,} inputs is full. Try again shortly.")
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        request = ModelRequest(self.model, self.batchers, self.limits)
        results: asyncio.Queue[Any] = asyncio.Queue()

        def end(last: BaseException) -> None:
            self._queued -= inputs
            self.metrics.input_tokens.inc(request.input_tokens)
            self.metrics.truncated_tokens.inc(request.truncated_tokens)
            results.put_nowait(last)

        def run() -> None:
            last: BaseException = StopAsyncIteration()
            try:
                with silenced(), api_names():  # The library's warnings quote users' text.
                    for item in work(request):
                        loop.call_soon_threadsafe(results.put_nowait, item)
            except BaseException as error:  # A panic in a Rust library isn't an `Exception`.
                last = error if isinstance(error, Exception) else RuntimeError().with_traceback(error.__traceback__)
            loop.call_soon_threadsafe(end, last)
            del last  # Its traceback holds this frame.

        self._threads.submit(run)
        self._queued += inputs
        task.add_done_callback(lambda _: request.predictor.cancel())
        return _until_exception(results)

    def close(self) -> None:
        self.batchers.close()
        self._threads.shutdown(wait=False)


def api_names() -> contextlib.AbstractContextManager[None]:
    """Makes messages name settings as a request does."""
    return renamed_settings(**_API_NAMES)


async def _until_exception(results: asyncio.Queue[Any]) -> AsyncIterator[Any]:
    while not isinstance(item := await results.get(), BaseException):
        yield item
    if not isinstance(item, StopAsyncIteration):
        raise item
