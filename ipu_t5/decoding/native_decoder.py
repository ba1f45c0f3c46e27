"""The decoder for a CPU, in which a pass through the encoder, or a whole step, is one call to the native kernels."""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ipu_t5.decoding.kv_cache.paged import PAGE, KVCache, SlotTable, Step
from ipu_t5.decoding.logits import Logits
from ipu_t5.decoding.packed_network import PackedNetwork
from ipu_t5.decoding.search import Prompt
from ipu_t5.decoding.torch_decoder import set_conditions
from ipu_t5.models.costs import slices_within
from ipu_t5.models.t5 import Stack
from ipu_t5.nn.conditioning import Conditions
from ipu_t5.nn.features import attribute_indices
from ipu_t5.nn.kernels import native

_TOKENS_PER_THREAD = 192  # In a pass of the encoder. More would fall out of the processor's cache.
_MAX_CANDIDATES = 64  # The kernel keeps them sorted by insertion. For more, torch is faster.


class NativeDecoder:
    """A scheduler's `Decoder`. A token's logits don't depend on what else is in its step, to the bit."""

    def __init__(self, network: PackedNetwork, cache: KVCache):
        self.cache = cache
        self.cheap_rows = 6 if network.is_int8 else 12  # With fewer, a step waits for its weights to come from memory.
        self._network = network
        self._architecture = network.inputs.architecture
        self._threads = torch.get_num_threads()
        self._logits = np.empty((0, native.padded(self._architecture.vocab_size)), np.float32)

    def limit_memory(self, share: float) -> None:
        """Its passes are small already."""

    def encode(self, prompts: Sequence[Prompt], tables: Sequence[SlotTable]) -> None:
        architecture = self._architecture
        for batch in self._batches(prompts):
            slots = np.concatenate([table.inputs for table in tables[batch]])
            memory, attributes = self._encode(prompts[batch], self._network.decoder, slots)
            set_conditions(tables[batch], attributes, memory if architecture.cut_cross_attention else None)

    def encoder_outputs(self, prompts: Sequence[Prompt]) -> Iterator[Tensor]:
        """The encoder's output for each prompt, [tokens, d_model]. It stores nothing in the cache."""
        for batch in self._batches(prompts):
            memory, _ = self._encode(prompts[batch], native.Stack(depth=0), np.empty(0, np.int32))
            yield from memory.split([len(prompt.inputs) for prompt in prompts[batch]])

    def _batches(self, prompts: Sequence[Prompt]) -> Iterator[slice]:
        return slices_within([len(prompt.inputs) for prompt in prompts], _TOKENS_PER_THREAD * self._threads)

    def _encode(
        self, prompts: Sequence[Prompt], decoder: native.Stack, slots: np.ndarray
    ) -> tuple[Tensor, Tensor | None]:
        """The encoder's output, and each prompt's attribute. Keys and values for `decoder`'s layers go in `slots`."""
        network, architecture = self._network, self._architecture
        lengths = np.array([len(prompt.inputs) for prompt in prompts])
        owners = np.repeat(np.arange(len(lengths)), lengths)
        starts, counts = (lengths.cumsum() - lengths)[owners], lengths[owners]
        spans = np.stack([np.arange(len(owners)) - starts, starts, counts, starts, counts], 1).astype(np.int32)
        attributes = attribute_indices([prompt.attribute for prompt in prompts], architecture.attribute_embeddings)
        conditions = Conditions(None if attributes is None else attributes[owners])
        tokens = np.concatenate([prompt.inputs for prompt in prompts]).astype(np.int64)
        embedded = self._embed(network.inputs.encoder, tokens, conditions)
        memory = torch.empty_like(embedded)
        network.kernels.encode(network.encoder, decoder, self._pass(embedded, spans, slots), memory.data_ptr())
        return memory, attributes

    def step(self, step: Step, candidates: int) -> Logits:
        """The logits are valid until the next step."""
        rows, vocab_size = len(step.outputs), self._architecture.vocab_size
        if rows > len(self._logits):
            self._logits = np.empty((rows, self._logits.shape[1]), np.float32)
        best = min(candidates, vocab_size, _MAX_CANDIDATES)
        normalizers = np.empty(rows, np.float32)
        ids, log_probs = np.empty((rows, best), np.int32), np.empty((rows, best), np.float32)
        embedded = self._embed(self._network.inputs.decoder, step.tokens, step.conditions)
        addresses = (array.ctypes.data for array in (step.outputs, self._logits, normalizers, ids, log_probs))
        self._network.kernels.decode(
            self._network.decoder, self._pass(embedded, step.spans, step.slots), native.Output(*addresses, rows, best)
        )
        values = torch.from_numpy(self._logits[:rows, :vocab_size])
        if candidates > _MAX_CANDIDATES:
            return Logits.of(values, candidates)
        return Logits(values, torch.from_numpy(normalizers), ids, log_probs)

    def _embed(self, stack: Stack, tokens: np.ndarray, conditions: Conditions) -> Tensor:
        """The first block's input, float32 [tokens, d_model]."""
        embedded = self._network.inputs.shared.forward(torch.from_numpy(tokens))
        return stack.condition(embedded, conditions).contiguous()

    def _pass(self, embedded: Tensor, spans: np.ndarray, slots: np.ndarray) -> native.Pass:
        """It holds only addresses, so the caller keeps the arrays."""
        addresses = embedded.data_ptr(), spans.ctypes.data, slots.ctypes.data, self.cache.entries.data_ptr()
        return native.Pass(*addresses, len(spans), PAGE, self._threads)
