"""Scoring and generation on IPUs. Short batches are padded, so any number of inputs runs on the same executables."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from typing import Any, Callable, Iterator, Sequence, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ipu_t5.core.batch import Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.meta_tensors import copy_module
from ipu_t5.decoding.kv_cache.ipu import DecoderStep
from ipu_t5.decoding.logits import Logits
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Hypothesis, Prompt, Scoring, Search, advance_searches, start_search
from ipu_t5.decoding.trie import Trie
from ipu_t5.estimators.interface import OnProgress
from ipu_t5.estimators.ipu import graphs
from ipu_t5.estimators.ipu.backend import Backend, InferenceProgram
from ipu_t5.estimators.ipu.graphs import DecoderGraph, pad_rows
from ipu_t5.estimators.ipu.trainer import free_ipus
from ipu_t5.estimators.planning.plan import Plan
from ipu_t5.models.lora_adapters import merged
from ipu_t5.models.t5 import T5
from ipu_t5.nn.features import fixed_row_features

T = TypeVar("T")
Kind = TypeVar("Kind", bound=Search)

# The encoder and the decoder take turns on the IPUs. The host keeps so much of the encoder's output in between.
_BYTES_PER_TURN = 2**30


@dataclasses.dataclass
class CompiledGraph:
    """A compiled graph for inference, with its plan."""

    graph: Any  # The module that was traced, whose attributes differ from one graph to the next.
    plan: Plan
    program: InferenceProgram

    @contextlib.contextmanager
    def attached(self) -> Iterator[InferenceProgram]:
        """Holds the IPUs for a while. Taking them sends the current weights."""
        self.program.attach()
        try:
            yield self.program
        finally:
            self.program.detach()


def compile_inference(
    purpose: str,
    graph: nn.Module,
    root: nn.Module,
    plan: Plan,
    backend: Backend,
    inputs: Sequence[Tensor],
    updatable: Sequence[str] = (),
) -> CompiledGraph:
    """Cuts `graph` into the plan's stages, whose names are relative to `root`, and compiles it. It keeps no IPU."""
    graphs.annotate_pipeline_stages(graph.eval(), root, plan, backend)
    program = backend.inference_program(graph, plan, updatable)
    log.info(f"Compiling for {purpose}.")
    program.compile(*inputs)
    program.detach()
    return CompiledGraph(graph, plan, program)


class InferenceProgramCache:
    """The inference programs for one architecture and pair of lengths. Each is compiled once, for any weights.

    Adapters are merged on the host, and so cost the device nothing.
    """

    def __init__(
        self, network: T5, lengths: Lengths, dtype: torch.dtype, backend: Backend, plan: Callable[[int], Plan]
    ):
        self.lengths = lengths
        self.architecture = network.architecture
        self._network = graphs.device_copy(merged(network), dtype).eval().requires_grad_(False)
        self._dtype = dtype
        self._backend = backend
        self._plan_for_beams = plan
        self._compiled: dict[str, CompiledGraph] = {}

    def load(self, network: T5) -> None:
        """Takes the weights of `network`, which reach the IPUs when a program is next attached."""
        free_ipus()  # First, since a trainer may hold newer weights than its network does.
        self._network.load_state_dict(merged(network).state_dict())

    def scorer(self) -> CompiledGraph:
        if "scoring" not in self._compiled:
            plan = self._plan_for_beams(1)
            network = copy_module(self._network)
            blank = fixed_row_features([[]] * plan.rows_per_call, self.lengths, self.architecture)
            self._compile("scoring", graphs.ScoringGraph(network, list(blank)), network, plan, list(blank.values()))
        return self._compiled["scoring"]

    def encoder(self) -> CompiledGraph:
        if "encoding" not in self._compiled:
            plan = self._plan_for_beams(1).without(["decoder", "head"])
            network = copy_module(self._network)
            blank = _encoder_inputs([[]] * plan.rows_per_call, self)
            self._compile("encoding", graphs.EncoderGraph(network), network, plan, blank)
        return self._compiled["encoding"]

    def decoder(self, beams: int, positions: int) -> CompiledGraph:
        capacity = max(positions, self.lengths.targets)  # So that a lower max_length needs no other program.
        name = f"decoding up to {capacity} tokens in {beams} {'beams' if beams > 1 else 'beam'}"
        if name not in self._compiled:
            # A call's device iterations would all share one cache.
            plan = dataclasses.replace(self._plan_for_beams(beams).without(["encoder"]), device_iterations=1)
            network = copy_module(self._network)
            rows = plan.rows_per_call
            memory = torch.zeros(rows, self.lengths.inputs, network.architecture.d_model, dtype=self._dtype)
            # A buffer spares sending the encoder's output at each step, but the host can't give each replica its own.
            buffered = plan.replicas == 1
            step = DecoderStep(network, plan.micro_batch_size, beams, capacity)
            graph = DecoderGraph(step, memory.shape if buffered else None)
            shapes = [(rows, beams), (rows, beams), (rows,), (rows, self.lengths.inputs)]
            blank = [torch.zeros(shape, dtype=torch.int64) for shape in shapes]
            if not buffered:
                blank.append(memory)
            if self.architecture.attribute_embeddings:
                blank.append(torch.zeros(rows, 1, dtype=torch.int64))
            self._compile(name, graph, network, plan, blank, ["memory"] if buffered else [])
        return self._compiled[name]

    def close(self) -> None:
        while self._compiled:
            self._compiled.popitem()[1].program.close()

    def _compile(
        self, name: str, graph: nn.Module, network: T5, plan: Plan, inputs: list[Tensor], updatable: Sequence[str] = ()
    ) -> None:
        self._compiled[name] = compile_inference(name, graph, network, plan, self._backend, inputs, updatable)


class IPUPredictor:
    """The `Predictor` for IPUs. Each call sends the network's current weights."""

    device = torch.device("cpu")

    def __init__(self, network: T5, programs: Callable[[], InferenceProgramCache]):
        self._network = network
        self._programs = programs

    def score(self, examples: Sequence[Example], on_progress: OnProgress | None = None) -> list[float]:
        if not examples:
            return []
        programs = self._loaded_programs()
        scorer = programs.scorer()
        scores = []
        rows = scorer.plan.rows_per_call
        with scorer.attached() as program:
            for chosen in _chunks(examples, rows):
                features = fixed_row_features(
                    [[example] for example in chosen], programs.lengths, programs.architecture
                )
                scores += program(*(pad_rows(x, rows) for x in features.values()))[: len(chosen)].tolist()
                if on_progress:
                    on_progress(len(chosen))
        return scores

    def generate(
        self, prompts: Sequence[Prompt], options: SearchConfig, on_progress: OnProgress | None = None
    ) -> list[list[Hypothesis]]:
        start = functools.partial(start_search, options=options, architecture=self._network.architecture)
        return self._search(prompts, options.beams, options.max_length, start, lambda done: done.finished, on_progress)

    def score_labels(
        self, prompts: Sequence[Prompt], labels: Trie, on_progress: OnProgress | None = None
    ) -> list[np.ndarray]:
        """It takes a step for each of the trie's nodes, on the program for greedy decoding."""
        start = functools.partial(Scoring, trie=labels, architecture=self._network.architecture)
        return self._search(prompts, 1, labels.longest, start, Scoring.scores, on_progress)

    def embed(self, prompts: Sequence[Prompt], on_progress: OnProgress | None = None) -> np.ndarray:
        means = np.empty((len(prompts), self._network.architecture.d_model), np.float32)
        if not prompts:
            return means
        programs = self._loaded_programs()
        for turn in _chunks(
            range(len(prompts)), max(1, _BYTES_PER_TURN // (programs.lengths.inputs * means[0].nbytes))
        ):
            is_input, memory, *_ = _encode(programs, [prompts[index] for index in turn])
            for index, output, is_real in zip(turn, memory, is_input):
                means[index] = output[is_real != 0].float().mean(0).numpy()
            if on_progress:
                on_progress(len(turn))
        return means

    def _search(
        self,
        prompts: Sequence[Prompt],
        beams: int,
        max_length: int,
        start: Callable[[Prompt], Kind],
        result: Callable[[Kind], T],
        on_progress: OnProgress | None,
    ) -> list[T]:
        """The `result` of each prompt's search, once it has ended."""
        if not prompts:
            return []
        programs = self._loaded_programs()
        decoder = programs.decoder(beams, max_length + max(len(prompt.prefix) for prompt in prompts))
        batches = _batches(prompts, decoder.plan.rows_per_call)
        batch_bytes = 4 * decoder.plan.rows_per_call * programs.lengths.inputs * self._network.architecture.d_model
        results: dict[int, T] = {}
        for turn in _chunks(batches, max(1, _BYTES_PER_TURN // batch_bytes)):
            encoded = _encode(programs, [prompts[index] for indices in turn for index in indices])
            with decoder.attached() as program:
                sizes = [len(indices) for indices in turn]
                for indices, *tensors in zip(turn, *(x.split(sizes) for x in encoded)):
                    searches = [start(prompts[index]) for index in indices]
                    StaticShapeDecoder(program, decoder.graph, decoder.plan, beams, *tensors).run(searches)
                    results.update(zip(indices, map(result, searches)))
                    if on_progress:
                        on_progress(len(indices))
        return [results[index] for index in range(len(prompts))]

    def stream(self, prompt: Prompt, options: SearchConfig) -> Iterator[list[int]]:
        yield self.generate([prompt], options)[0][0].tokens  # In one piece, so that a reader can't hold the IPUs.

    def _loaded_programs(self) -> InferenceProgramCache:
        programs = self._programs()
        programs.load(self._network)
        return programs


def _encode(programs: InferenceProgramCache, prompts: Sequence[Prompt]) -> list[Tensor]:
    """Returns what a `StaticShapeDecoder` needs.

    That is which positions hold input, [prompts, inputs]; the encoder's output, [prompts, inputs, d_model]; and for a
    network that embeds them, the attributes, [prompts, 1].
    """
    examples = [Example(prompt.inputs, prompt.inputs[-1:], attribute=prompt.attribute) for prompt in prompts]
    inputs = _encoder_inputs([[example] for example in examples], programs)
    encoder = programs.encoder()
    rows = encoder.plan.rows_per_call
    with encoder.attached() as program:
        calls = zip(*(x.split(rows) for x in inputs))
        outputs = [program(*(pad_rows(x, rows) for x in call)) for call in calls]
    _, is_input, *attributes = inputs
    return [is_input, torch.cat(outputs)[: len(prompts)], *(per_token[:, :1] for per_token in attributes)]


def _encoder_inputs(rows: Sequence[Sequence[Example]], programs: InferenceProgramCache) -> list[Tensor]:
    """The tokens, their segment ids, and any attributes."""
    features = fixed_row_features(rows, programs.lengths, programs.architecture)
    return [tensor for name, tensor in features.items() if name.startswith("encoder_")]


def _batches(prompts: Sequence[Prompt], rows: int) -> list[Sequence[int]]:
    """The indices of each batch's prompts.

    A batch has one length of prefix, and inputs of similar length, whose outputs tend to end together.
    """
    order = sorted(range(len(prompts)), key=lambda index: (len(prompts[index].prefix), len(prompts[index].inputs)))
    groups = itertools.groupby(order, key=lambda index: len(prompts[index].prefix))
    return [batch for _, group in groups for batch in _chunks(list(group), rows)]


def _chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class StaticShapeDecoder:
    """The decoder on IPUs, for one batch. All rows are at one position, and a row idles once its search has ended."""

    def __init__(
        self,
        program: InferenceProgram,
        graph: DecoderGraph,
        plan: Plan,
        beams: int,
        is_input: Tensor,
        memory: Tensor,
        attributes: Tensor | None = None,
    ):
        self._program = program
        self._rows, self._beams = plan.rows_per_call, beams
        self._constants = [pad_rows(is_input, self._rows)]
        if hasattr(graph, "memory"):
            graph.memory.copy_(pad_rows(memory, self._rows))
            program.send_buffers()
        else:
            self._constants.append(pad_rows(memory, self._rows))
        if attributes is not None:
            self._constants.append(pad_rows(attributes, self._rows))

    def run(self, searches: Sequence[Search]) -> None:
        """Runs a search for each input to its end. Their prefixes must be of one length."""
        tokens = torch.zeros(self._rows, self._beams, dtype=torch.int64)
        parents = torch.arange(self._beams).repeat(self._rows, 1)  # The reordering that a step applies to the cache.
        live = dict(enumerate(searches))
        position = -1
        while live:
            # Scoring goes back to an earlier position for each branch of its trie.
            position = min(position + 1, len(next(iter(live.values())).beams[0]) - 1)
            for row, search in live.items():
                tokens[row, : len(search.beams)] = torch.tensor([beam[position] for beam in search.beams])
            logits = self._program(tokens, parents, torch.full((self._rows,), position), *self._constants)
            open_searches = list(live.values())
            if position + 1 < len(open_searches[0].beams[0]):  # Still within the prefix.
                continue
            values = torch.cat([logits[row, : len(search.beams)] for row, search in live.items()])
            chosen = advance_searches(open_searches, Logits.of(values, open_searches[0].candidates))
            for row, own in zip(live, chosen):
                parents[row, : len(own)] = torch.tensor(own, dtype=torch.int64)
            live = {row: search for row, search in live.items() if not search.is_done}
