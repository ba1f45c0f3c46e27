"""Span corruption and T5's other unsupervised objectives: i.i.d. denoising and prefix language modelling.

They are seqio preprocessors, under the T5 library's names. Each takes documents whose tokens are in "targets", and
gives examples with "inputs" and "targets" but no EOS yet.

AutoGraph can't always find a lambda's source, and then warns at length. So none is traced without `no_autograph`.
"""

from __future__ import annotations

import functools
import math
from typing import Callable, Mapping, Sequence

from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import DEFAULT_LENGTH
from ipu_t5.core.tensorflow import no_autograph, seqio, tf
from ipu_t5.data.vocabularies import from_seqio

FeatureLengths = Mapping[str, int]
Features = Mapping[str, tf.Tensor]
OutputFeatures = Mapping[str, seqio.Feature]
Seeds = Sequence[tf.Tensor]
TensorFn = Callable[..., tf.Tensor]

_MAX_DOCUMENT_LENGTH = 65536
_DOCUMENTS_JOINED = 128  # So that few examples are the short end of a document.


def span_corruption(
    dataset: tf.data.Dataset,
    sequence_length: FeatureLengths | None,
    output_features: OutputFeatures,
    mean_noise_span_length: float = 3.0,
    noise_density: float = 0.15,
    *,
    sentinels: Sequence[int] | None = None,
    join_documents: bool = True,
    kept: Sequence[str] = (),
) -> tf.data.Dataset:
    """Hides spans: "a b c d e f" gives the inputs "a <X> d e <Y>" and the targets "<X> b c <Y> f".

    `sentinels` stand in for the vocabulary's own. The features in `kept` pass through, if documents aren't joined.
    """
    inputs_length = _length(sequence_length, "inputs")
    raw_length, targets_length = random_spans_helper(inputs_length, noise_density, mean_noise_span_length)
    if _length(sequence_length, "targets") < targets_length:
        raise UserError(
            f"Span corruption of {inputs_length} input tokens makes {targets_length} target tokens, more than the "
            f"targets' sequence_length. Use {{'inputs': {inputs_length}, 'targets': {targets_length}}}."
        )
    spans = _noise_and_spans(raw_length, noise_density, mean_noise_span_length)[1]
    sentinels = sentinels or _sentinels(output_features, spans)
    mask = functools.partial(
        random_spans_noise_mask, noise_density=noise_density, mean_noise_span_length=mean_noise_span_length
    )
    chunks = select_random_chunk(dataset, kept=kept)
    segments = split_tokens(reduce_concat_tokens(chunks) if join_documents else chunks, raw_length, kept=kept)
    return _corrupt(segments, mask, functools.partial(noise_span_to_unique_sentinel, sentinels=sentinels), kept)


def iid_denoising(
    dataset: tf.data.Dataset,
    sequence_length: FeatureLengths | None,
    output_features: OutputFeatures,
    noise_density: float = 0.15,
) -> tf.data.Dataset:
    """Like `span_corruption`, but each token is hidden by its own chance."""

    def targets_length(length: int) -> float:
        # A hidden token costs itself, and mostly a sentinel. This allows three standard deviations of bad luck.
        variance = length * noise_density * (1 - noise_density)
        return length * noise_density + variance + 3 * 2 * variance**0.5

    raw_length = _max_raw_length(sequence_length, targets_length)
    sentinels = _sentinels(output_features, round(raw_length * noise_density * (1 - noise_density)))
    mask = functools.partial(iid_noise_mask, noise_density=noise_density)
    segments = split_tokens(reduce_concat_tokens(select_random_chunk(dataset)), raw_length)
    return _corrupt(segments, mask, functools.partial(noise_span_to_unique_sentinel, sentinels=sentinels))


def prefix_lm(
    dataset: tf.data.Dataset, sequence_length: FeatureLengths | None, noise_density: float = 0.5
) -> tf.data.Dataset:
    """Cuts text at a random place: the start is the inputs, and the rest, `noise_density` on average, the targets."""
    mask = functools.partial(random_suffix_noise_mask, noise_density=noise_density)
    raw_length = _max_raw_length(sequence_length, lambda n: n - max(1, round((n - 1) * (1 - 2 * noise_density))))
    segments = split_tokens(select_random_chunk(dataset), raw_length)
    return _corrupt(segments, mask, no_autograph(lambda tokens, hidden: tf.boolean_mask(tokens, ~hidden)))


OBJECTIVE_PREPROCESSORS: Mapping[str, Callable[..., tf.data.Dataset]] = {
    "span_corruption": span_corruption,
    "prefix_lm": prefix_lm,
    "iid_denoising": iid_denoising,
}


def select_random_chunk(
    dataset: tf.data.Dataset,
    max_length: int = _MAX_DOCUMENT_LENGTH,
    keys: Sequence[str] = ("targets",),
    kept: Sequence[str] = (),
    min_length: int | None = None,
    start_anywhere: bool = False,
) -> tf.data.Dataset:
    """Keeps one stretch of each document, so that a huge one can't fill many batches in a row.

    The features in `keys` are cut alike, those in `kept` pass through whole, and the others are dropped.
    """

    @seqio.map_over_dataset(num_seeds=1)
    def select(features: Features, seed: tf.Tensor) -> Features:
        size = _shared_length(features, keys)
        length = max_length
        if min_length is not None:
            seed, other = tf.unstack(tf.random.experimental.stateless_split(seed))
            length = tf.random.stateless_uniform([], other, min_length, max_length, tf.int32)
        if start_anywhere:  # Overhanging either end, so that every token has the same chance.
            start = tf.random.stateless_uniform([], seed, 1 - length, tf.maximum(size, 1), tf.int32)
        else:
            chunks = tf.maximum(1, (size + length - 1) // length)
            start = length * tf.random.stateless_uniform([], seed, 0, chunks, tf.int32)
        stretches = {key: features[key][tf.maximum(start, 0) : start + length] for key in keys}
        return {**stretches, **{key: features[key] for key in kept}}

    return select(dataset)


def reduce_concat_tokens(
    dataset: tf.data.Dataset, batch_size: int = _DOCUMENTS_JOINED, key: str = "targets"
) -> tf.data.Dataset:
    """Joins each `batch_size` documents into one, and drops every feature but `key`."""
    documents = dataset.map(no_autograph(lambda features: features[key])).ragged_batch(batch_size)
    return documents.map(no_autograph(lambda tokens: {key: tf.reshape(getattr(tokens, "flat_values", tokens), [-1])}))


def split_tokens(
    dataset: tf.data.Dataset,
    max_length: int,
    keys: Sequence[str] = ("targets",),
    kept: Sequence[str] = (),
    min_length: int | None = None,
) -> tf.data.Dataset:
    """Cuts documents into segments. With a `min_length`, each document draws its length, evenly on a log scale."""

    def segments(features: Features, seed: tf.Tensor | None = None) -> Features:
        length = max_length
        if min_length:
            length = tf.exp(tf.random.stateless_uniform([], seed, math.log(min_length), math.log(max_length)))
            length = tf.maximum(min_length, tf.cast(length, tf.int32))
        starts = tf.cast(tf.range(0, _shared_length(features, keys), length), tf.int64)
        cut = {key: tf.RaggedTensor.from_row_starts(features[key], starts, validate=False) for key in keys}
        return {**cut, **{key: tf.repeat(features[key][None], tf.size(starts), axis=0) for key in kept}}

    documents = dataset.filter(no_autograph(lambda features: tf.size(features[keys[0]]) > 0))
    cut = seqio.map_over_dataset(segments, num_seeds=1)(documents) if min_length else documents.map(segments)
    # The map makes plain tensors of the ragged ones' rows.
    return cut.unbatch().map(no_autograph(lambda features: dict(features)))


def denoise(
    dataset: tf.data.Dataset,
    make_mask: TensorFn,
    make_inputs: TensorFn,
    make_targets: TensorFn,
    kept: Sequence[str] = (),
) -> tf.data.Dataset:
    """Makes each example's inputs and targets from its tokens and a noise mask.

    It calls `make_mask(length, seeds)`, and the other two with `(tokens, mask, seeds)`. Each gets a pair of seeds.
    """

    @seqio.map_over_dataset(num_seeds=1)
    def corrupt(features: Features, seed: tf.Tensor) -> Features:
        tokens = features["targets"]
        seeds = tf.unstack(tf.random.experimental.stateless_split(seed, 6))
        mask = make_mask(tf.size(tokens), seeds[:2])
        example = {"inputs": make_inputs(tokens, mask, seeds[2:4]), "targets": make_targets(tokens, mask, seeds[4:])}
        return {**example, **{key: features[key] for key in kept}}

    return corrupt(dataset)


def random_spans_helper(
    inputs_length: int, noise_density: float, mean_noise_span_length: float, markers: tuple[int, int] = (1, 1)
) -> tuple[int, int]:
    """Returns the most raw tokens whose corrupted form fits the inputs, and the length of their targets, with EOS.

    `markers` are the tokens that each span adds to the inputs and to the targets.
    """

    def lengths(raw_length: int) -> tuple[int, int]:
        noise, spans = _noise_and_spans(raw_length, noise_density, mean_noise_span_length)
        return raw_length - noise + spans * markers[0] + 1, noise + spans * markers[1] + 1

    raw_length = inputs_length - 1
    while lengths(raw_length + 1)[0] <= inputs_length:
        raw_length += 1
    if noise_density == 0.5 and lengths(raw_length)[1] > inputs_length:  # So that equal lengths will do.
        raw_length -= 1
    return raw_length, lengths(raw_length)[1]


def random_spans_noise_mask(
    length: tf.Tensor, seeds: Seeds, noise_density: float, mean_noise_span_length: float
) -> tf.Tensor:
    """A mask, [length], in which kept and hidden spans take turns, from a kept one to a hidden one."""
    # In float64, to round as `_noise_and_spans` does.
    noise = tf.clip_by_value(_rounded(tf.cast(length, tf.float64) * noise_density), 1, length - 1)
    spans = tf.clip_by_value(_rounded(tf.cast(noise, tf.float64) / mean_noise_span_length), 1, length - noise)
    sizes = tf.stack(
        [_random_segmentation(length - noise, spans, seeds[1]), _random_segmentation(noise, spans, seeds[0])], axis=1
    )
    return tf.repeat(tf.tile([False, True], [spans]), tf.reshape(sizes, [-1]))


def iid_noise_mask(length: tf.Tensor, seeds: Seeds, noise_density: float) -> tf.Tensor:
    """A mask, [length], that hides each token with the chance `noise_density`."""
    return tf.random.stateless_uniform([length], seeds[0]) < noise_density


def random_suffix_noise_mask(length: tf.Tensor, seeds: Seeds, noise_density: float) -> tf.Tensor:
    """A mask, [length], that hides all after a random place. It leaves at least one token on each side."""
    shortest = tf.maximum(1, _rounded(tf.cast(length - 1, tf.float64) * (1 - 2 * noise_density)))
    return tf.range(length) >= tf.random.stateless_uniform([], seeds[0], shortest, length, tf.int32)


def noise_span_to_unique_sentinel(tokens: tf.Tensor, noise_mask: tf.Tensor, sentinels: Sequence[int]) -> tf.Tensor:
    """Replaces each run of masked tokens with the next sentinel."""
    starts = noise_mask & ~tf.pad(noise_mask[:-1], [[1, 0]])
    # An unlucky i.i.d. draw can outrun the sentinels. Reusing the last is better than a real word in its place.
    numbers = tf.clip_by_value(tf.cumsum(tf.cast(starts, tf.int32)) - 1, 0, len(sentinels) - 1)
    marked = tf.where(starts, tf.gather(tf.constant(sentinels, tokens.dtype), numbers), tokens)
    return tf.boolean_mask(marked, starts | ~noise_mask)


def _corrupt(
    segments: tf.data.Dataset, make_mask: TensorFn, hide: TensorFn, kept: Sequence[str] = ()
) -> tf.data.Dataset:
    """Makes examples whose targets hide just what their inputs show."""
    segments = segments.filter(no_autograph(lambda features: tf.size(features["targets"]) > 1))
    make_inputs = no_autograph(lambda tokens, mask, _: hide(tokens, mask))
    make_targets = no_autograph(lambda tokens, mask, _: hide(tokens, ~mask))
    return denoise(segments, make_mask, make_inputs, make_targets, kept)


def _shared_length(features: Features, keys: Sequence[str]) -> tf.Tensor:
    first, *others = (tf.shape(features[key])[0] for key in keys)
    checks = [tf.debugging.assert_equal(first, other, f"{list(keys)} must be of one length.") for other in others]
    with tf.control_dependencies(checks):
        return tf.identity(first)


def _noise_and_spans(length: int, noise_density: float, mean_noise_span_length: float) -> tuple[int, int]:
    noise = min(max(round(length * noise_density), 1), length - 1)
    return noise, min(max(round(noise / mean_noise_span_length), 1), length - noise)


def _random_segmentation(total: tf.Tensor, parts: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Positive sizes that add up to `total`, every such list being equally likely. A seed gives the same as in T5."""
    is_cut = seqio.stateless_shuffle(tf.range(total - 1) < parts - 1, seed)
    cuts = tf.cast(tf.where(is_cut)[:, 0], tf.int32) + 1
    return tf.concat([cuts, [total]], 0) - tf.concat([[0], cuts], 0)


def _rounded(value: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.round(value), tf.int32)


def _length(sequence_length: FeatureLengths | None, feature: str) -> int:
    """A feature's length, or the default where seqio passes None: an example can't be made without one."""
    length = (sequence_length or {}).get(feature) or DEFAULT_LENGTH
    if feature == "inputs" and length < 3:
        raise UserError(f"{length} input tokens leave no room to hide any. Raise the inputs' sequence_length.")
    return length


def _max_raw_length(sequence_length: FeatureLengths | None, targets_length: Callable[[int], float]) -> int:
    """The most raw tokens that leave room for EOS on both sides."""
    lengths = range(_length(sequence_length, "inputs") - 1, 1, -1)
    room = _length(sequence_length, "targets") - 1
    return next((length for length in lengths if targets_length(length) <= room), 2)


def _sentinels(output_features: OutputFeatures, needed: int) -> Sequence[int]:
    sentinels = from_seqio(output_features["targets"].vocabulary).sentinel_ids
    if not sentinels:
        raise UserError(
            "This objective needs sentinels (<extra_id_0> and so on), and the vocabulary has none. "
            "Use a vocabulary with extra ids, or the objective 'prefix_lm'."
        )
    if needed > len(sentinels):
        raise UserError(
            f"Each example would hide about {needed} spans, and the vocabulary has {len(sentinels)} sentinels. "
            "Lower the inputs' sequence_length or the noise_density."
        )
    return sentinels
