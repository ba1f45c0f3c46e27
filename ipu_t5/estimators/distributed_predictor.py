"""Generation and scoring divided among processes, each of which ends up with all the results."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import numpy as np

from ipu_t5.core.batch import Example
from ipu_t5.core.lengths import Lengths
from ipu_t5.core.meta_tensors import is_meta, materialized_copy
from ipu_t5.core.processes import ProcessGroup
from ipu_t5.decoding import Hypothesis, Prompt, SearchConfig
from ipu_t5.estimators.interface import OnProgress, Predictor
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.models.t5 import T5

_ROUND = 256  # Items for each process between exchanges, so that none waits long for another, however large the job.


@dataclass
class DistributedPredictor:
    process_group: ProcessGroup
    local: TorchEstimator
    network: T5
    lengths: Lengths

    def generate(
        self, prompts: Sequence[Prompt], options: SearchConfig, on_progress: OnProgress | None = None
    ) -> list[list[Hypothesis]]:
        self._agree("inputs", [prompt.inputs for prompt in prompts])
        return self._spread(prompts, lambda predictor, own: predictor.generate(own, options), on_progress)

    def score(self, examples: Sequence[Example], on_progress: OnProgress | None = None) -> list[float]:
        self._agree("inputs", [example.inputs for example in examples])
        self._agree("targets", [example.targets for example in examples])
        return self._spread(examples, lambda predictor, own: predictor.score(own), on_progress)

    def _agree(self, name: str, sequences: Sequence[np.ndarray]) -> None:
        self.process_group.check_same(
            f"the {name} (their number, and a checksum)",
            (len(sequences), hash(tuple(hash(tuple(tokens.tolist())) for tokens in sequences))),
            f"Give every process the same {name}, in the same order.",
        )

    def _spread(self, items: Sequence[Any], job: Callable[..., list[Any]], on_progress: OnProgress | None) -> list[Any]:
        size, predictor = self.process_group.size, self._predictor()
        order = sorted(range(len(items)), key=lambda index: -len(items[index].inputs))
        results: dict[int, Any] = {}
        for start in range(0, len(order), _ROUND * size):
            hands = [order[start + rank : start + _ROUND * size : size] for rank in range(size)]
            own = [items[index] for index in hands[self.process_group.rank]]
            for hand, found in zip(
                hands, self.process_group.on_every_rank(functools.partial(job, predictor, own) if own else list)
            ):
                results.update(zip(hand, found))
            if on_progress:
                on_progress(sum(map(len, hands)))
        return [results[index] for index in range(len(items))]

    def _predictor(self) -> Predictor:
        """Made for each call, since a trainer may have changed the weights."""
        network = materialized_copy(self.network, self.local.device) if is_meta(self.network) else self.network
        return self.local.predictor(network, self.lengths)
