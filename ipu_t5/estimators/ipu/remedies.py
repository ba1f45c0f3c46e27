"""The search for changes of settings with which a model is estimated to fit its IPUs, and their wording.

It knows a change only as gin keys and values. The caller's planner checks each one.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Callable, Dict, Mapping, Sequence

from ipu_t5.core.lengths import Lengths
from ipu_t5.core.setting_names import advice
from ipu_t5.estimators.ipu.config import IPUConfig
from ipu_t5.estimators.planning.plan import MAX_IPUS
from ipu_t5.nn.lora import LoRA

Changes = Dict[str, Any]  # New values, by gin key.

IPUS, LORA, LENGTHS = "IPUEstimator.ipus", "Model.lora", "Model.sequence_length"
_SHORTEST_LENGTH = 32

# Settings that save memory, or hand a choice back to the planner, and cost neither IPUs nor text. The later ones are
# the first to be left alone.
_SAVINGS: Changes = {
    "IPUConfig.optimizer_state_offchip": True,
    "IPUConfig.recompute_checkpoint_every_layer": True,
    "IPUEstimator.micro_batch_size": None,
    "IPUEstimator.inference_batch_size": None,
    "IPUEstimator.precision": "float16",
    **{
        f"IPUConfig.{field.name}": [-1] if field.default == (-1,) else field.default
        for field in dataclasses.fields(IPUConfig)
        if field.name.endswith(("_per_ipu", "_per_replica", "replication_factor", "accumulation_steps"))
    },
}


def find_remedies(current: Mapping[str, Any], fits: Callable[[Changes], bool]) -> list[Changes]:
    """Alternative changes, each of which `fits` has accepted. None has a part that it could do without.

    More IPUs, LoRA and shorter rows are each tried alone, and are combined only where they fail alone.

    Args:
        current: The settings as they are, by gin key.
        fits: Whether the model is estimated to fit after some changes.
    """
    savings = {key: value for key, value in _SAVINGS.items() if current[key] != value}
    remedies = []
    if savings and fits(savings):
        remedies.append(_without_needless(savings, savings, fits))
        savings = {}  # Any other remedy is of interest only as a way to do without them.

    choices = _choices(current)
    sufficient: list[set[str]] = []
    for count in range(1, len(choices) + 1):
        for keys in itertools.combinations(choices, count):
            changes = {**savings, **{key: choices[key][-1] for key in keys}}
            if any(fewer <= set(keys) for fewer in sufficient) or not fits(changes):
                continue
            sufficient.append(set(keys))
            for key in reversed(keys):  # The rows are kept as long as possible, and then the IPUs as few.
                changes = _mildest(changes, key, choices[key], fits)
            remedies.append(_without_needless(changes, savings, fits))
    return remedies


def fields_of(owner: str, changes: Changes) -> dict[str, Any]:
    """Those of the changes that are to one class, such as "IPUConfig", by field."""
    return {key.partition(".")[2]: value for key, value in changes.items() if key.startswith(f"{owner}.")}


def spell(changes: Changes) -> str:
    """The changes as a user would write them: as flags for a command, and otherwise as keywords."""
    keywords, flags = [], []
    for key, value in changes.items():
        if key == LENGTHS:
            value = value.inputs if value.inputs == value.targets else value._asdict()
        if key == LORA:
            keywords.append(f"lora=LoRA(rank={value.rank})")
            flags.append(f"--lora_rank {value.rank}")
        else:
            keywords.append(f"{key.partition('.')[2]}={value!r}")
            has_flag = key == LENGTHS and isinstance(value, int)
            flags.append(f"--sequence_length {value}" if has_flag else f'--gin_param "{key} = {value!r}"')
    return advice(python=", ".join(keywords), command_line=" ".join(flags))


def _choices(current: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
    """The values to try for each setting that has a price, from the mildest to the most drastic."""
    ipus, lengths = current[IPUS] or MAX_IPUS, current[LENGTHS]  # With no limit, the planner has tried them all.
    limits = [2**power for power in reversed(range((max(lengths) - 1).bit_length())) if 2**power >= _SHORTEST_LENGTH]
    choices: dict[str, Sequence[Any]] = {
        IPUS: [2**power for power in range(ipus.bit_length(), MAX_IPUS.bit_length())],
        LORA: [] if current[LORA] else [LoRA()],
        LENGTHS: [Lengths(*(min(length, limit) for length in lengths)) for limit in limits],
    }
    return {key: values for key, values in choices.items() if values}


def _mildest(changes: Changes, key: str, values: Sequence[Any], fits: Callable[[Changes], bool]) -> Changes:
    """The changes with the first of `values` that fits, found by bisection. The last is known to."""
    low, high = 0, len(values) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if fits({**changes, key: values[middle]}) else (middle + 1, high)
    return {**changes, key: values[high]}


def _without_needless(changes: Changes, savings: Changes, fits: Callable[[Changes], bool]) -> Changes:
    """The changes, less each of the `savings` that they fit without."""
    for key in reversed(list(savings)):
        if fits(fewer := {name: value for name, value in changes.items() if name != key}):
            changes = fewer
    return changes
