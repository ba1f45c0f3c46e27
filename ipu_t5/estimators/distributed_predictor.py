"""Generation and scoring divided among processes, each of which ends up with all the results."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Callable, Iterator, Sequence, TypeVar

import numpy as np
import torch

from ipu_t5.core.batch import Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.meta_tensors import is_meta
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.decoding.search import Hypothesis, Prompt
from ipu_t5.decoding.trie import Trie
from ipu_t5.estimators.interface import OnProgress, Predictor
from ipu_t5.estimators.pytorch.device_weights import gathered_copy
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.estimators.pytorch.placement import Placement, find_device
from ipu_t5.models.t5 import T5

Item = TypeVar("Item", Prompt, Example)
Result = TypeVar("Result")

# Items for each process between exchanges, so that none waits long for another, however large the job.
_ITEMS_PER_ROUND = 256


@dataclass
class DistributedPredictor:
    """A `Predictor` that deals the items out to the processes. Each runs the whole network, with `local`."""

    process_group: ProcessGroup
    local: TorchEstimator
    network: T5
    lengths: Lengths

    @property
    def device(self) -> torch.device:
        return find_device(self.local.device)

    def generate(
        self, prompts: Sequence[Prompt], options: SearchConfig, on_progress: OnProgress | None = None
    ) -> list[list[Hypothesis]]:
        self._check_same("inputs", [prompt.inputs for prompt in prompts])
        return self._distribute(prompts, lambda predictor, own: predictor.generate(own, options), on_progress)

    def stream(self, prompt: Prompt, options: SearchConfig) -> Iterator[list[int]]:
        yield self.generate([prompt], options)[0][0].tokens  # In one piece, so that the processes stay in step.

    def score(self, examples: Sequence[Example], on_progress: OnProgress | None = None) -> list[float]:
        self._check_same("inputs", [example.inputs for example in examples])
        self._check_same("targets", [example.targets for example in examples])
        return self._distribute(examples, lambda predictor, own: predictor.score(own), on_progress)

    def score_labels(
        self, prompts: Sequence[Prompt], labels: Trie, on_progress: OnProgress | None = None
    ) -> list[np.ndarray]:
        self._check_same("inputs", [prompt.inputs for prompt in prompts])
        self._check_same("labels", [labels.tokens])
        return self._distribute(prompts, lambda predictor, own: predictor.score_labels(own, labels), on_progress)

    def embed(self, prompts: Sequence[Prompt], on_progress: OnProgress | None = None) -> np.ndarray:
        self._check_same("inputs", [prompt.inputs for prompt in prompts])
        means = self._distribute(prompts, lambda predictor, own: list(predictor.embed(own)), on_progress)
        return np.array(means, np.float32).reshape(len(prompts), self.network.architecture.d_model)

    def _check_same(self, name: str, sequences: Sequence[np.ndarray]) -> None:
        self.process_group.check_same(
            f"the {name} (their number, and a checksum)",
            (len(sequences), hash(tuple(hash(tuple(tokens.tolist())) for tokens in sequences))),
            f"Give every process the same {name}, in the same order.",
        )

    def _distribute(
        self,
        items: Sequence[Item],
        job: Callable[[Predictor, list[Item]], list[Result]],
        on_progress: OnProgress | None,
    ) -> list[Result]:
        """Deals by length, so that the processes have about the same work."""
        size = self.process_group.size
        predictor = self._predictor()

        def run_share(own: list[Item]) -> list[Result]:
            return job(predictor, own) if own else []

        order = sorted(range(len(items)), key=lambda index: -len(items[index].inputs))
        results: dict[int, Result] = {}
        for start in range(0, len(order), _ITEMS_PER_ROUND * size):
            this_round = order[start : start + _ITEMS_PER_ROUND * size]
            shares = [this_round[rank::size] for rank in range(size)]
            own = [items[index] for index in shares[self.process_group.rank]]
            found_by_rank = self.process_group.on_every_rank(functools.partial(run_share, own))
            for share, found in zip(shares, found_by_rank):
                results.update(zip(share, found))
            if on_progress:
                on_progress(len(this_round))
        return [results[index] for index in range(len(items))]

    def _predictor(self) -> Predictor:
        """A new predictor for each call, since a trainer may have changed the weights."""
        placement = Placement.choose(self.local.device, self.local.for_inference().precision, None, {})
        network = gathered_copy(self.network, placement) if is_meta(self.network) else self.network
        return self.local.predictor(network, self.lengths)
