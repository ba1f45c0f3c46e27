"""The gin files that the T5 library ships or released, as the settings that each stands for."""

from __future__ import annotations

from ipu_t5.compat.released_models import released_model

# These macros set a model's size and dropout wherever a file says nothing else.
LINKS = """
Unitransformer.d_model = %d_model
DenseReluDense.hidden_size = %d_ff
SelfAttention.key_value_size = %d_kv
SelfAttention.num_heads = %num_heads
make_layer_stack.num_layers = %num_layers
DenseReluDense.dropout_rate = %dropout_rate
SelfAttention.dropout_rate = %dropout_rate
sublayer_dropout.dropout_rate = %dropout_rate
mesh_train_dataset_fn.mixture_or_task_name = %MIXTURE_NAME
mesh_eval_dataset_fn.mixture_or_task_name = %MIXTURE_NAME
get_vocabulary.mixture_or_task_name = %MIXTURE_NAME
"""

# d_model, d_ff, num_heads, num_layers and d_kv.
_SIZES = {
    "1.0": {
        "small": (512, 2048, 8, 6, 64),
        "base": (768, 3072, 12, 12, 64),
        "large": (1024, 4096, 16, 24, 64),
        "3B": (1024, 16384, 32, 24, 128),
        "11B": (1024, 65536, 128, 24, 128),
    },
    "1.1": {
        "tiny": (32, 64, 2, 2, 64),
        "small": (512, 1024, 6, 8, 64),
        "base": (768, 2048, 12, 12, 64),
        "large": (1024, 2816, 16, 24, 64),
        "xl": (2048, 5120, 32, 24, 64),
        "xxl": (4096, 10240, 64, 24, 64),
    },
}
_VERSION_1_1 = """
dropout_rate = 0.0
DenseReluDense.activation = ['gelu', 'linear']
Unitransformer.shared_embedding_and_softmax_weights = False
"""
_TARGETS_LENGTHS = {
    "default": 512,
    "glue_v002_proportional": 84,
    "super_glue_v102_proportional": 62,
    "squad_v010_allanswers": 97,
    "en_mix": 114,
    **dict.fromkeys(["cnn_dailymail_v002", "wsc_dpr_simple_proportional"], 512),
    **dict.fromkeys(["wmt_t2t_ende_v003", "wmt15_enfr_v003", "wmt16_enro_v003"], 512),
}
_SPAN = """
inputs_length = 512
targets_length = @random_spans_targets_length()
noise_density = 0.15
mean_noise_span_length = 3.0
run.sequence_length = {'inputs': %inputs_length, 'targets': %targets_length}
unsupervised.preprocessors = [@select_random_chunk, @reduce_concat_tokens, @split_tokens, @denoise]
select_random_chunk.max_length = 65536
split_tokens.max_tokens_per_segment = @random_spans_tokens_length()
denoise:
    noise_density = %noise_density
    noise_mask_fn = @random_spans_noise_mask
    inputs_fn = @noise_span_to_unique_sentinel
    targets_fn = @nonnoise_span_to_unique_sentinel
random_spans_noise_mask.mean_noise_span_length = %mean_noise_span_length
random_spans_helper:
    inputs_length = %inputs_length
    noise_density = %noise_density
    mean_noise_span_length = %mean_noise_span_length
    extra_tokens_per_span_inputs = 1
    extra_tokens_per_span_targets = 1
"""


def _lines(*lines: str) -> str:
    return "\n".join([*lines, ""])


def _model(version: str, sizes: tuple[int, ...]) -> str:
    macros = (f"{name} = {size}" for name, size in zip(("d_model", "d_ff", "num_heads", "num_layers", "d_kv"), sizes))
    return _lines(*macros, _VERSION_1_1 if version == "1.1" else "")


def _every_checkpoint(mode: str, macro: str) -> str:
    return _lines(f"run.mode = {mode!r}", f"{macro} = 'all'", f"run.eval_checkpoint_step = %{macro}")


FILES = {
    "dataset.gin": _lines("MIXTURE_NAME = 'glue_v002_proportional'", "run.train_dataset_fn = @mesh_train_dataset_fn"),
    "eval.gin": _every_checkpoint("eval", "eval_checkpoint_step") + "Bitransformer.decode.max_decode_length = 128\n",
    "score_eval.gin": _every_checkpoint("score_eval", "eval_checkpoint_step"),
    "infer.gin": _every_checkpoint("infer", "infer_checkpoint_step")
    + _lines(
        "decode_from_file.input_filename = %input_filename", "decode_from_file.output_filename = %output_filename"
    ),
    "score_from_file.gin": _lines(
        "run.mode = 'score_from_strings'",
        "score_from_strings.inputs = %inputs_filename",
        "score_from_strings.targets = %targets_filename",
        "save_scores.scores_filename = %scores_filename",
    ),
    "score_from_task.gin": _lines(
        "run.mode = 'score_from_dataset'",
        "run.dataset_split = 'test'",
        "save_scores.scores_filename = %scores_filename",
    ),
    "greedy_decode.gin": _lines("Bitransformer.decode.beam_size = 1"),
    "beam_search.gin": _lines("Bitransformer.decode.beam_size = 4", "Bitransformer.decode.alpha = 0.6"),
    "sample_decode.gin": _lines("Bitransformer.decode.beam_size = 1", "Bitransformer.decode.temperature = 1.0"),
    "learning_rate_schedules/constant_0_001.gin": _lines(
        "run.learning_rate_schedule = @constant_learning_rate", "constant_learning_rate.learning_rate = 0.001"
    ),
    "learning_rate_schedules/rsqrt_no_ramp_down.gin": _lines(
        "run.learning_rate_schedule = @learning_rate_schedule_noam",
        "learning_rate_schedule_noam.linear_decay_fraction = 0.0",
    ),
    "objectives/span.gin": _SPAN,
    "models/bi_v1.gin": _model("1.0", _SIZES["1.0"]["base"]),
    **{f"models/bi_v1_{size}.gin": _model("1.0", _SIZES["1.0"][size]) for size in ("small", "large", "3B", "11B")},
    **{
        f"models/t5.{version}.{size}.gin": _model(version, sizes)
        for version, table in _SIZES.items()
        for size, sizes in table.items()
    },
    **{
        f"sequence_lengths/{name}.gin": f"run.sequence_length = {{'inputs': 512, 'targets': {length}}}\n"
        for name, length in _TARGETS_LENGTHS.items()
    },
}


def released_config(folder: str) -> str:
    """The gin text that stands for the operative config in a released model's folder."""
    model = released_model(folder)
    assert model is not None
    return _lines(
        FILES[model.gin_file],
        _SPAN,
        FILES["learning_rate_schedules/rsqrt_no_ramp_down.gin"],
        f"init_checkpoint = '{str(folder).rstrip('/')}/model.ckpt-{model.step}'",
        "tokens_per_batch = 1048576",
        "run.init_checkpoint = %init_checkpoint",
        "run.batch_size = ('tokens_per_batch', %tokens_per_batch)",
        "run.sequence_length = {'inputs': 512, 'targets': 512}",
        "run.train_steps = 1000000000",
    )
