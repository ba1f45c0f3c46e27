"""Which of Mesh's bindings are supported, which are ignored, and which are refused."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ipu_t5.checkpoints.gin_parser import Binding
from ipu_t5.checkpoints.mesh.architecture import DROPOUT_RATES, SETTINGS, STACKS, T5_BINDINGS
from ipu_t5.core.errors import UserError, did_you_mean


def _keys(**arguments: str) -> list[str]:
    return [f"{name}.{argument}" for name, listed in arguments.items() for argument in listed.split()]


SCHEDULE_ARGUMENTS = {
    "learning_rate_schedule_noam": "warmup_steps linear_decay_fraction multiplier offset",
    "constant_learning_rate": "learning_rate",
    "constant": "value",
    "truncated_rsqrt": "warmup_steps",
    "linear_warmup": "steps_or_fraction",
    "linear_decay": "steps_or_fraction",
    "linear_decay_learning_rate": "initial_lr offset",
    "product_learning_rate": "factors",
}
ADAFACTOR_ARGUMENTS = (
    "multiply_by_parameter_scale beta1 clipping_threshold factored epsilon1 epsilon2 min_dim_size_to_factor"
)
_SUPPORTED = _keys(
    **SCHEDULE_ARGUMENTS,
    AdafactorOptimizer=ADAFACTOR_ARGUMENTS,
    adafactor_decay_rate_pow="exponent",
    run="""mode train_steps batch_size sequence_length dataset_split learning_rate_schedule init_checkpoint optimizer
        save_checkpoints_steps keep_checkpoint_max variable_filter eval_checkpoint_step eval_summary_dir export_path
        export_checkpoint_step""",
    tpu_estimator_model_fn="init_checkpoint",  # Older Mesh's name for run's, which the released configs have.
    auto_train_steps="train_tokens",
    get_vocabulary="mixture_or_task_name",
    mesh_train_dataset_fn="mixture_or_task_name seed pack",
    mesh_eval_dataset_fn="mixture_or_task_name num_eval_examples",
    tsv_dataset_fn="filename",
    serialize_num_microbatches="tokens_per_microbatch_per_replica",
    decode="beam_size alpha temperature sampling_keep_top_k max_decode_length",
    decode_from_file="input_filename output_filename",
    score_from_strings="inputs targets",
    save_scores="scores_filename",
    Unitransformer="z_loss label_smoothing vocab_divisor",
    make_layer_stack="layers",
)
# These place the work on devices.
DEVICE_BINDINGS = _keys(
    run="mesh_shape mesh_devices layout_rules autostack iterations_per_loop tpu tpu_job_name tpu_zone gcp_project",
    tpu_mesh_shape="*",
    SimdMeshImpl="*",
    pack_dataset="use_custom_ops",
    make_bitransformer="layout mesh_shape",
    get_variable_dtype="*",
    rewrite_stack_variables="*",
    tpu_estimator_model_fn="hierarchical_tiling_spec outer_batch_size tpu_summaries model_info_file",
    LayerStack="recompute_grads",
)
# These change nothing in a T5, are always so here, or are the T5 library's own dead ones.
_IGNORED = _keys(
    run="""vocabulary skip_seen_data checkpoint_input_pipeline output_eval_examples perplexity_eval_steps
        model_dir""",
    mesh_train_dataset_fn="use_cached",
    mesh_eval_dataset_fn="use_cached pack deterministic seed",
    tsv_dataset_fn="vocabulary shuffle_buffer_size",
    save_scores="save_example_text",
    Unitransformer="max_length loss_denominator",  # Adafactor's steps don't depend on the loss's scale.
    SelfAttention="""hyperprompt_hidden_dim hyperprompt_length_decoder hyperprompt_length_encoder
        hyperprompt_mtlshare hyperprompt_task_num""",
    sublayer_rms_norm="name",
    sample_autoregressive="temperature sampling_keep_top_k",  # Bitransformer.decode passes its own.
    **dict.fromkeys(
        ["LocalSelfAttention", "TalkingHeadsSelfAttention", "GeneralBilinearSelfAttention"], "dropout_rate"
    ),
    **dict.fromkeys(["configurable_vocabulary", "get_sentencepiece_model_path", "maybe_print_dataset"], "*"),
    **dict.fromkeys(["num_parallel_calls", "SentencePieceVocabulary", "Vocabulary", "train_model"], "*"),
)
# Each of these is supported only with the values listed. A reference stands as its name.
TRAINING_VALUES: Mapping[str, Sequence[Any]] = {
    "run.train_dataset_fn": [None, "mesh_train_dataset_fn", "tsv_dataset_fn"],
    "run.train_model_fn": ["train_model"],
    "run.total_run_steps": [None],
    "run.seen_data_init_step": [0],
    "mesh_train_dataset_fn.shuffle": [True],
    "pack_or_pad.pack": [True],
    "pack_or_pad.ensure_eos": [True, False],
    "pack_or_pad.feature_keys": [None],
    "product_learning_rate.offset": [0],
    "adafactor_decay_rate_pow.offset": [0],
    "tpu_estimator_model_fn.init_variable_filter": ["", None],
    "init_checkpoint_variable_mapping.mapping_fn": [None],
    "should_load_variable.filter_fn": [None],
    "Unitransformer.loss_fn": [None],
    "Unitransformer.loss_on_targets_only": [False],
    "Unitransformer.token_dropout_rate": [0],
    "SelfAttention.z_loss_coeff": [None],
    "VarianceScalingInitializer.distribution": ["normal"],
    "VarianceScalingInitializer.mode": ["fan_in"],
    "VarianceScalingInitializer.scale": [1],
    **dict.fromkeys(_keys(AdafactorOptimizer="decay_rate exclude_from_parameter_scale stacked_dim_names"), (None,)),
}
INFERENCE_VALUES: Mapping[str, Sequence[Any]] = {
    "run.predict_fn": [None],
    "run.eval_dataset_fn": [None, "mesh_eval_dataset_fn"],
    "infer_model.decode_fn": ["decode_from_file"],
    "decode.decode_length_multiplier": [1.5],
    "decode.decode_length_constant": [10],
    "sample_autoregressive.stop_at_token": [1],
    "sample_autoregressive.max_steps": [None],
    "sample_autoregressive.never_end": [False],
    "sample_autoregressive.remove_partial_sequences": [False],
    "sample_autoregressive.bos_id": [0],
    "mesh_eval_dataset_fn.shuffle_eval_examples": [False],
    "get_checkpoint_iterator.skip_until": [0],
    "get_checkpoint_iterator.stop_after": [None],
    "get_checkpoint_iterator.find_closest": [True],
    "decode_from_file.repeats": [1],
    "decode_from_file.eos_id": [1],
    "score_from_strings.eos_id": [1],
    "score_from_strings.score_eos": [True],
    "score_from_strings.score_postprocess_fn": ["save_scores"],
    "score_from_dataset.score_postprocess_fn": ["save_scores"],
    "score_from_dataset.score_dataset_fn": ["mesh_eval_dataset_fn"],
}
# Training never calls these, so Mesh's operative config wouldn't have them.
NOT_SAVED = ("decode", "sample_autoregressive", "mesh_eval_dataset_fn")
_NETWORK_BINDINGS = {*T5_BINDINGS, *DROPOUT_RATES, *(key for keys in SETTINGS.values() for key in keys)}
_KNOWN = {*_SUPPORTED, *DEVICE_BINDINGS, *_IGNORED, *TRAINING_VALUES, *INFERENCE_VALUES, *_NETWORK_BINDINGS}
CONFIGURABLES = {key.partition(".")[0] for key in _KNOWN} - {"MtfModel"}  # That one is a real configurable.


def matches_any(binding: Binding, keys: Sequence[str]) -> bool:
    """Whether one of `keys` names this binding, exactly or as "configurable.*"."""
    return binding.key in keys or f"{binding.name}.*" in keys


def check_known(binding: Binding) -> None:
    """Refuses a binding of one of the `CONFIGURABLES` whose argument or scope isn't known."""
    if matches_any(binding, [*DEVICE_BINDINGS, *_IGNORED]):
        return
    if binding.key not in _KNOWN:
        hint = did_you_mean(binding.key, _KNOWN) or " Remove it, or see docs/migrating.md."
        raise UserError(f"{binding.source}: ipu_t5 doesn't support {binding}.{hint}")
    in_a_stack = binding.scope in STACKS and any(key.startswith(f"{binding.name}.") for key in _NETWORK_BINDINGS)
    if binding.scope and not (in_a_stack and binding.name != "run") and binding.name not in SCHEDULE_ARGUMENTS:
        raise UserError(f"{binding.source}: nothing runs in the scope of {binding}. Write it without the scope.")
