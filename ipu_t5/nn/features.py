"""Examples to tensors in either layout, under seqio's feature names.

A fixed row of two packed examples, (7 8 1 -> 3 1) and (9 1 -> 4 5 1), with lengths of 6:

    encoder_input_tokens   7 8 1 9 1 0        decoder_input_tokens   0 3 0 4 5 0
    encoder_segment_ids    1 1 1 2 2 0        decoder_target_tokens  3 1 4 5 1 0
                                              decoder_loss_weights   1 1 1 1 1 0
                                              decoder_segment_ids    1 1 2 2 2 0

Padding is masked by its segment id, so it is 0 whatever the model's own padding id is.
The flat form has no padding, and `lengths` [(3, 2), (2, 3)] in place of the segment ids.

For a network with attribute embeddings, either form also has `encoder_attributes` and `decoder_attributes`, which hold
each token's `Example.attribute`.
"""

from __future__ import annotations

from typing import Any, Dict, Protocol, Sequence

import numpy as np
import torch

from ipu_t5.core.batch import Example
from ipu_t5.core.checks import check_int
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import Lengths

Features = Dict[str, Any]


class FeatureConfig(Protocol):
    """What features depend on of a network. An `Architecture` is one."""

    @property
    def decoder_start_token_id(self) -> int: ...

    @property
    def attribute_embeddings(self) -> int: ...


def flat_features(examples: Sequence[Example], config: FeatureConfig) -> Features:
    """The features in the flat layout: tensors of [tokens], and `lengths`."""
    arrays = [_example_arrays(example, config) for example in examples]
    features = {name: torch.from_numpy(np.concatenate([each[name] for each in arrays])) for name in arrays[0]}
    return {**features, "lengths": [(len(example.inputs), example.decoder_length) for example in examples]}


def fixed_row_features(rows: Sequence[Sequence[Example]], lengths: Lengths, config: FeatureConfig) -> Features:
    """The features in the fixed-row layout: tensors of [rows, length]. An empty row is all padding."""
    encoder, decoder = (len(rows), lengths.inputs), (len(rows), lengths.targets)
    arrays: dict[str, np.ndarray] = {
        "encoder_input_tokens": np.zeros(encoder, np.int64),
        "decoder_input_tokens": np.zeros(decoder, np.int64),
        "decoder_target_tokens": np.zeros(decoder, np.int64),
        "decoder_loss_weights": np.zeros(decoder, np.float32),
        "encoder_segment_ids": np.zeros(encoder, np.int64),
        "decoder_segment_ids": np.zeros(decoder, np.int64),
    }
    if config.attribute_embeddings:
        arrays.update(encoder_attributes=np.zeros(encoder, np.int64), decoder_attributes=np.zeros(decoder, np.int64))
    for index, row in enumerate(rows):
        if not row:
            continue
        features = flat_features(row, config)
        for side, sizes in zip(("encoder", "decoder"), zip(*features.pop("lengths"))):
            features[f"{side}_segment_ids"] = np.repeat(np.arange(1, len(row) + 1), sizes)
        for name, values in features.items():
            if len(values) > arrays[name].shape[1]:
                raise UserError(f"A row has {len(values)} {name}, more than {lengths} allows. Raise sequence_length.")
            arrays[name][index, : len(values)] = np.asarray(values)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def attribute_indices(indices: Sequence[int], attributes: int) -> torch.Tensor | None:
    """The `indices` as a tensor, checked against a network's number of `attributes`. None if it has none."""
    if not attributes:
        return None
    return torch.tensor([_check_attribute(index, attributes) for index in indices], dtype=torch.int64)


def copy_to_device(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """The `values` as a tensor on `device`."""
    tensor = torch.as_tensor(values)
    if tensor.is_cpu and device.type == "cuda":
        # From pinned memory, so that the host needn't wait for the work that is queued on the GPU.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _check_attribute(index: int, attributes: int) -> int:
    if check_int("An attribute's index", index, minimum=0) >= attributes:
        raise UserError(f"This model has {attributes} attribute embeddings. Use 0 to {attributes - 1}, not {index}.")
    return index


def _example_arrays(example: Example, config: FeatureConfig) -> dict[str, np.ndarray]:
    targets = np.concatenate([example.prefix, example.targets]).astype(np.int64)
    weights = np.zeros(len(targets), np.float32)
    weights[len(example.prefix) :] = 1 if example.weights is None else example.weights
    sequences = {
        "encoder_input_tokens": np.asarray(example.inputs, np.int64),
        "decoder_input_tokens": np.concatenate([[config.decoder_start_token_id], targets[:-1]]),
        "decoder_target_tokens": targets,
        "decoder_loss_weights": weights,
    }
    if attributes := config.attribute_embeddings:
        for side, size in (("encoder", len(example.inputs)), ("decoder", len(targets))):
            sequences[f"{side}_attributes"] = np.full(size, _check_attribute(example.attribute, attributes), np.int64)
    return sequences
