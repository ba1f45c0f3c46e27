"""The T5 library's token preprocessors: those of `data/seqio/span_denoising.py`, with its signatures and gin names."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import gin

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.tensorflow import no_autograph, seqio, tf
from ipu_t5.data.seqio import span_denoising
from ipu_t5.data.vocabularies import from_seqio
from ipu_t5.tokenizers.vocabulary import PieceVocabulary

Features = Mapping[str, seqio.Feature]
Lengths = Mapping[str, int]
Keys = Sequence[str]

_REQUIRED: Any = gin.REQUIRED
_configurable = gin.configurable(module="t5.data.preprocessors")

iid_denoising = span_denoising.iid_denoising


def span_corruption(
    dataset: tf.data.Dataset,
    sequence_length: Lengths,
    output_features: Features,
    mean_noise_span_length: float = 3.0,
    noise_density: float = 0.15,
    input_feature_key: str = "inputs",
    merge_examples_to_reduce_padding: bool = True,
    reserved_for_packing: int | None = None,
    passthrough_feature_keys: Keys | None = None,
) -> tf.data.Dataset:
    if passthrough_feature_keys and merge_examples_to_reduce_padding:
        raise UserError("Merged examples can't pass features through. Set merge_examples_to_reduce_padding=False.")
    lengths = sequence_length and {
        "inputs": sequence_length[input_feature_key] - (reserved_for_packing or 0),
        "targets": sequence_length["targets"],
    }
    vocabulary = output_features["targets"].vocabulary
    corrupted = span_denoising.span_corruption(
        dataset,
        lengths,
        output_features,
        mean_noise_span_length,
        noise_density,
        sentinels=None if _own_sentinels(vocabulary) else _sentinels(vocabulary),
        join_documents=merge_examples_to_reduce_padding,
        kept=passthrough_feature_keys or (),
    )
    return _inputs_named(corrupted, input_feature_key)


def prefix_lm(
    dataset: tf.data.Dataset, sequence_length: Lengths, output_features: Features, noise_density: float = 0.5
) -> tf.data.Dataset:
    return span_denoising.prefix_lm(dataset, sequence_length, noise_density)


@_configurable
def unsupervised(
    dataset: tf.data.Dataset,
    preprocessors: Sequence[Callable[..., Any]] | None = None,
    output_features: Features | None = None,
    sequence_length: Lengths | None = None,
) -> tf.data.Dataset:
    """Applies the `preprocessors` that gin names, as `objectives/span.gin` does."""
    if preprocessors is None:
        log.warning("unsupervised.preprocessors isn't bound, so nothing is hidden. Parse objectives/span.gin.")
    context = {"output_features": output_features, "sequence_length": sequence_length}
    for preprocess in preprocessors or ():
        dataset = preprocess(dataset, **{name: value for name, value in context.items() if value})
    return dataset


@_configurable
def select_random_chunk(
    dataset: tf.data.Dataset,
    output_features: Features,
    max_length: int | None = None,
    feature_key: str = "targets",
    additional_feature_keys: Keys | None = None,
    passthrough_feature_keys: Keys | None = None,
    sequence_length: Lengths | None = None,
    uniform_random_start: bool = False,
    min_length: int | None = None,
    **unused_kwargs: Any,
) -> tf.data.Dataset:
    if max_length is None:
        if sequence_length is None:
            raise UserError("select_random_chunk needs max_length or sequence_length.")
        max_length = _length_without_eos(feature_key, sequence_length, output_features)
    keys, kept = _cut_and_kept(feature_key, additional_feature_keys, passthrough_feature_keys)
    filled = dataset.filter(no_autograph(lambda features: tf.size(features[feature_key]) > 0))
    return span_denoising.select_random_chunk(filled, max_length, keys, kept, min_length, uniform_random_start)


@_configurable
def reduce_concat_tokens(
    dataset: tf.data.Dataset, feature_key: str = "targets", batch_size: int = 128, **unused_kwargs: Any
) -> tf.data.Dataset:
    return span_denoising.reduce_concat_tokens(dataset, batch_size, feature_key)


@_configurable
def split_tokens(
    dataset: tf.data.Dataset,
    min_tokens_per_segment: int | None = None,
    max_tokens_per_segment: int = _REQUIRED,
    feature_key: str = "targets",
    additional_feature_keys: Keys | None = None,
    passthrough_feature_keys: Keys | None = None,
    **unused_kwargs: Any,
) -> tf.data.Dataset:
    keys, kept = _cut_and_kept(feature_key, additional_feature_keys, passthrough_feature_keys)
    return span_denoising.split_tokens(dataset, max_tokens_per_segment, keys, kept, min_tokens_per_segment)


@_configurable
def split_tokens_to_inputs_length(
    dataset: tf.data.Dataset, sequence_length: Lengths, output_features: Features, **kwargs: Any
) -> tf.data.Dataset:
    return split_tokens(
        dataset, max_tokens_per_segment=_length_without_eos("inputs", sequence_length, output_features), **kwargs
    )


@_configurable
def denoise(
    dataset: tf.data.Dataset,
    output_features: Features,
    noise_density: float = _REQUIRED,
    noise_mask_fn: Callable[..., Any] = _REQUIRED,
    inputs_fn: Callable[..., Any] = _REQUIRED,
    targets_fn: Callable[..., Any] | None = None,
    passthrough_feature_keys: Keys | None = None,
    input_feature_key: str = "inputs",
    **unused_kwargs: Any,
) -> tf.data.Dataset:
    """Hides tokens by `noise_mask_fn`, and makes inputs and targets. With no `targets_fn`, they are the whole text."""
    vocabulary = output_features["targets"].vocabulary

    # Named functions, which AutoGraph can read. The user's own, which these call, may need it.
    def make_mask(length: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        return noise_mask_fn(length, noise_density, seeds=seeds)

    def make_inputs(tokens: tf.Tensor, mask: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        return inputs_fn(tokens, mask, vocabulary, seeds=seeds)

    def make_targets(tokens: tf.Tensor, mask: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        return targets_fn(tokens, mask, vocabulary, seeds=seeds) if targets_fn else tokens

    corrupted = span_denoising.denoise(dataset, make_mask, make_inputs, make_targets, passthrough_feature_keys or ())
    return _inputs_named(corrupted, input_feature_key)


@_configurable
def iid_noise_mask(length: tf.Tensor, noise_density: float, seeds: tf.Tensor | None = None) -> tf.Tensor:
    return span_denoising.iid_noise_mask(length, _given_or_new(seeds), noise_density)


@_configurable
def random_spans_noise_mask(
    length: tf.Tensor,
    noise_density: float,
    seeds: tf.Tensor,
    mean_noise_span_length: float = 3.0,
    random_roll: bool = False,
) -> tf.Tensor:
    """A mask of random spans. Without `random_roll`, it begins with a kept span and ends with a hidden one."""
    if not noise_density:
        return tf.zeros([length], tf.bool)
    mask = span_denoising.random_spans_noise_mask(tf.maximum(length, 2), seeds, noise_density, mean_noise_span_length)
    if random_roll:
        (a, b), (c, d) = (tf.unstack(seed) for seed in seeds)
        mask = tf.roll(mask, tf.random.stateless_uniform([], (a + d, b - c), 0, tf.size(mask), tf.int32), axis=0)
    return mask[:length]


@_configurable
def noise_span_to_unique_sentinel(
    tokens: tf.Tensor, noise_mask: tf.Tensor, vocabulary: seqio.Vocabulary, seeds: tf.Tensor
) -> tf.Tensor:
    return span_denoising.noise_span_to_unique_sentinel(tokens, noise_mask, _sentinels(vocabulary))


@_configurable
def nonnoise_span_to_unique_sentinel(
    tokens: tf.Tensor, noise_mask: tf.Tensor, vocabulary: seqio.Vocabulary, seeds: tf.Tensor
) -> tf.Tensor:
    return span_denoising.noise_span_to_unique_sentinel(tokens, ~noise_mask, _sentinels(vocabulary))


@_configurable
def noise_token_to_sentinel(
    tokens: tf.Tensor, noise_mask: tf.Tensor, vocabulary: seqio.Vocabulary, seeds: tf.Tensor | None = None
) -> tf.Tensor:
    return tf.where(noise_mask, tf.constant(_sentinels(vocabulary)[0], tokens.dtype), tokens)


@_configurable
def noise_token_to_random_token(
    tokens: tf.Tensor,
    noise_mask: tf.Tensor,
    vocabulary: seqio.Vocabulary,
    seeds: tf.Tensor | None = None,
    num_reserved_tokens: int = 3,
) -> tf.Tensor:
    """Replaces each masked token with any id from `num_reserved_tokens` up."""
    seed = _given_or_new(seeds)[0]
    noise = tf.random.stateless_uniform(
        tf.shape(tokens), seed, num_reserved_tokens, vocabulary.vocab_size, tokens.dtype
    )
    return tf.where(noise_mask, noise, tokens)


@_configurable
def noise_token_to_random_token_or_sentinel(
    tokens: tf.Tensor,
    noise_mask: tf.Tensor,
    vocabulary: seqio.Vocabulary,
    seeds: tf.Tensor | None = None,
    random_prob: float = 0.1,
) -> tf.Tensor:
    """BERT's noise, and CAE-T5's: a masked token becomes a random one by the chance `random_prob`, or else a mask."""
    seeds = _given_or_new(seeds)
    return tf.where(
        tf.random.stateless_uniform(tf.shape(tokens), seeds[0]) < random_prob,
        noise_token_to_random_token(tokens, noise_mask, vocabulary, seeds=seeds[1:]),
        noise_token_to_sentinel(tokens, noise_mask, vocabulary),
    )


@_configurable
def drop_noise_tokens(
    tokens: tf.Tensor, noise_mask: tf.Tensor, vocabulary: seqio.Vocabulary, seeds: tf.Tensor
) -> tf.Tensor:
    return tf.boolean_mask(tokens, ~noise_mask)


@_configurable
def drop_nonnoise_tokens(
    tokens: tf.Tensor, noise_mask: tf.Tensor, vocabulary: seqio.Vocabulary, seeds: tf.Tensor
) -> tf.Tensor:
    return tf.boolean_mask(tokens, noise_mask)


@_configurable
def random_spans_helper(
    inputs_length: int = _REQUIRED,
    noise_density: float = _REQUIRED,
    mean_noise_span_length: float = _REQUIRED,
    extra_tokens_per_span_inputs: int = _REQUIRED,
    extra_tokens_per_span_targets: int = _REQUIRED,
    verbose: bool = False,
) -> tuple[int, int]:
    markers = extra_tokens_per_span_inputs, extra_tokens_per_span_targets
    return span_denoising.random_spans_helper(inputs_length, noise_density, mean_noise_span_length, markers)


@_configurable
def random_spans_tokens_length() -> int:
    return random_spans_helper()[0]


@_configurable
def random_spans_targets_length() -> int:
    return random_spans_helper()[1]


def _given_or_new(seeds: tf.Tensor | None) -> tf.Tensor:
    """A pair of seeds, [2, 2]. Code for the T5 library's early releases, such as CAE-T5, passes none."""
    return tf.random.uniform([2, 2], maxval=tf.int32.max, dtype=tf.int32) if seeds is None else seeds


def _own_sentinels(vocabulary: seqio.Vocabulary) -> Sequence[int]:
    own = from_seqio(vocabulary)
    return own.sentinel_ids if isinstance(own, PieceVocabulary) else []


def _sentinels(vocabulary: seqio.Vocabulary) -> Sequence[int]:
    """The sentinels' ids. For a vocabulary without any, the T5 library counts down from its last id."""
    return _own_sentinels(vocabulary) or list(range(vocabulary.vocab_size - 1, 1, -1))


def _length_without_eos(key: str, sequence_length: Lengths, output_features: Features) -> int:
    return sequence_length[key] - int(output_features[key].add_eos)


def _cut_and_kept(key: str, additional: Keys | None, passthrough: Keys | None) -> tuple[Keys, Keys]:
    cut, kept = [key, *(additional or ())], passthrough or ()
    if both := sorted(set(cut) & set(kept)):
        raise UserError(f"{both} can't be both cut and passed through. Take them out of passthrough_feature_keys.")
    return cut, kept


def _inputs_named(dataset: tf.data.Dataset, key: str) -> tf.data.Dataset:
    if key == "inputs":
        return dataset
    return dataset.map(no_autograph(lambda row: {key if name == "inputs" else name: x for name, x in row.items()}))
