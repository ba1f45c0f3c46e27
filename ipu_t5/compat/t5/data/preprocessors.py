"""Stands in for `t5.data.preprocessors`."""

from ipu_t5.compat.missing_names import module_getattr
from ipu_t5.compat.text_preprocessors import glue, parse_tsv, preprocess_tsv, squad, summarize, translate
from ipu_t5.compat.token_preprocessors import (
    denoise,
    drop_noise_tokens,
    drop_nonnoise_tokens,
    iid_denoising,
    iid_noise_mask,
    noise_span_to_unique_sentinel,
    noise_token_to_random_token,
    noise_token_to_random_token_or_sentinel,
    noise_token_to_sentinel,
    nonnoise_span_to_unique_sentinel,
    prefix_lm,
    random_spans_helper,
    random_spans_noise_mask,
    random_spans_targets_length,
    random_spans_tokens_length,
    reduce_concat_tokens,
    select_random_chunk,
    span_corruption,
    split_tokens,
    split_tokens_to_inputs_length,
    unsupervised,
)
from ipu_t5.core.tensorflow import seqio

rekey = seqio.preprocessors.rekey
tokenize = seqio.preprocessors.tokenize

__all__ = [
    "denoise",
    "drop_noise_tokens",
    "drop_nonnoise_tokens",
    "glue",
    "iid_denoising",
    "iid_noise_mask",
    "noise_span_to_unique_sentinel",
    "noise_token_to_random_token",
    "noise_token_to_random_token_or_sentinel",
    "noise_token_to_sentinel",
    "nonnoise_span_to_unique_sentinel",
    "parse_tsv",
    "prefix_lm",
    "preprocess_tsv",
    "random_spans_helper",
    "random_spans_noise_mask",
    "random_spans_targets_length",
    "random_spans_tokens_length",
    "reduce_concat_tokens",
    "rekey",
    "select_random_chunk",
    "span_corruption",
    "split_tokens",
    "split_tokens_to_inputs_length",
    "squad",
    "summarize",
    "tokenize",
    "translate",
    "unsupervised",
]
__getattr__ = module_getattr(__name__)
