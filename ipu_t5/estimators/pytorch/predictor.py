"""Generation and scoring on one device, in batches of similar length."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Iterator, Mapping, Sequence

import torch

from ipu_t5.core.batch import Example
from ipu_t5.decoding.kv_cache.cpu import CachedDecoder, CacheFullError
from ipu_t5.decoding.kv_cache.gpu import PaddedDecoder
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Decoder, Hypothesis, Prompt, decode
from ipu_t5.estimators.interface import OnProgress
from ipu_t5.estimators.pytorch.cuda_graphs import GraphRecorder
from ipu_t5.estimators.pytorch.placement import Placement
from ipu_t5.estimators.pytorch.weight_prepacking import prepacked
from ipu_t5.models.costs import decoding_bytes, encoding_bytes, slices_within, training_bytes
from ipu_t5.models.losses import TokenLoss
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import attribute_indices, flat_features


class TorchPredictor:
    """The `Predictor` of a `TorchEstimator`."""

    def __init__(self, network: T5, placement: Placement):
        self._network = network.to(placement.device)
        self._placement = placement
        self._is_on_cpu = placement.device.type == "cpu"
        self._recorder = GraphRecorder(placement.device)
        self._attributes = network.architecture.attribute_embeddings

    def generate(
        self, prompts: Sequence[Prompt], options: SearchConfig, on_progress: OnProgress | None = None
    ) -> list[list[Hypothesis]]:
        results: dict[int, list[Hypothesis]] = {}
        with self._inference() as network:
            for output_length, max_cache_bytes in self._attempts(options.max_length):
                remaining = {index: prompt for index, prompt in enumerate(prompts) if index not in results}
                with contextlib.suppress(CacheFullError):
                    for indices in self._prompt_batches(remaining, output_length, options.beams):
                        found = self._decode(network, [prompts[index] for index in indices], options, max_cache_bytes)
                        results.update(zip(indices, found))
                        if on_progress:
                            on_progress(len(indices))
        return [results[index] for index in range(len(prompts))]

    def score(self, examples: Sequence[Example], on_progress: OnProgress | None = None) -> list[float]:
        lengths = [(len(example.inputs), example.decoder_length) for example in examples]
        order = sorted(range(len(examples)), key=lengths.__getitem__)
        costs = [training_bytes(self._network.architecture, *lengths[index], flat=True) for index in order]
        results: dict[int, float] = {}
        with self._inference() as network:
            for batch in slices_within(costs, self._placement.max_bytes):
                indices = order[batch]
                features = self._placement.to_device(
                    flat_features([examples[index] for index in indices], network.architecture)
                )
                losses = TokenLoss(network)(**features).cpu().split([lengths[index][1] for index in indices])
                results.update(zip(indices, (-float(token_losses.sum()) for token_losses in losses)))
                if on_progress:
                    on_progress(len(indices))
        return [results[index] for index in range(len(examples))]

    def _attempts(self, max_length: int) -> Iterator[tuple[int, float]]:
        """For each attempt, the output length to size batches for, and the bytes that their KV caches may reach.

        When a cache outgrows that, the next attempt takes the prompts that are left.
        """
        if self._is_on_cpu and max_length > 64:
            # Few outputs come near a high limit. The caches grow as they are needed, by half each time.
            yield max(64, max_length // 4), 1.5 * self._placement.max_bytes
        yield max_length, math.inf

    def _decode(
        self, network: T5, prompts: Sequence[Prompt], options: SearchConfig, max_cache_bytes: float
    ) -> list[list[Hypothesis]]:
        inputs = [prompt.inputs for prompt in prompts]
        attributes = attribute_indices([prompt.attribute for prompt in prompts], self._attributes)
        decoder: Decoder = (
            CachedDecoder(network, inputs, options.beams, max_cache_bytes, attributes)
            if self._is_on_cpu
            else PaddedDecoder(network, inputs, options.beams, self._recorder, attributes)
        )
        return decode(decoder, prompts, options, network.architecture)

    def _prompt_batches(self, prompts: Mapping[int, Prompt], output_length: int, beams: int) -> Iterator[list[int]]:
        """Batches of indices, longest input first. A batch has one length of prefix."""
        order = sorted(prompts, key=lambda index: (len(prompts[index].prefix), -len(prompts[index].inputs)))
        split = self._ragged_batches if self._is_on_cpu else self._padded_batches
        for prefix, group in itertools.groupby(order, key=lambda index: len(prompts[index].prefix)):
            indices = list(group)
            lengths = [len(prompts[index].inputs) for index in indices]
            yield from (indices[batch] for batch in split(lengths, prefix + output_length, beams))

    def _ragged_batches(self, lengths: Sequence[int], output_length: int, beams: int) -> Iterator[slice]:
        costs = [decoding_bytes(self._network.architecture, length, output_length, beams) for length in lengths]
        return slices_within(costs, self._placement.max_bytes)

    def _padded_batches(self, lengths: Sequence[int], output_length: int, beams: int) -> Iterator[slice]:
        """Slices that fit in memory. Each is padded to its first input, so it takes none under half that length."""
        architecture = self._network.architecture
        start = 0
        while start < len(lengths):
            longest = lengths[start]
            cost = decoding_bytes(architecture, longest, output_length, beams)
            count = max(1, self._placement.max_bytes // (cost + encoding_bytes(architecture, longest)))
            count = sum(2 * length + 32 >= longest for length in lengths[start : start + count])
            yield slice(start, start + count)
            start += count

    @contextlib.contextmanager
    def _inference(self) -> Iterator[T5]:
        """The context for inference, which yields the network to run: the model's own, or its prepacked copy."""
        if self._network.training:
            self._network.eval()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._placement.tuned_allocator())
            stack.enter_context(self._placement.exclusive())
            if self._is_on_cpu and (copy := prepacked(self._network, self._placement.precision)):
                stack.enter_context(torch.inference_mode())
                yield copy
            else:
                stack.enter_context(torch.no_grad())  # In inference mode, autocast would cast the weights at each step.
                stack.enter_context(self._placement.autocast())
                yield self._network
