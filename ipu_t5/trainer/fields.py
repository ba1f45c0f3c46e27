"""The training arguments' names and defaults, by what becomes of them."""

# HfArgumentParser evaluates these annotations, on Python 3.8 too, so they are neither postponed nor in newer syntax.
# ruff: noqa: RUF009

from dataclasses import dataclass, field
from typing import Any, List, Optional, Union


def described(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass
class SupportedArguments:
    output_dir: str = described("trainer_output", "Where checkpoints, metrics and the model are written.")
    overwrite_output_dir: bool = False
    do_train: bool = False
    do_eval: bool = False
    do_predict: bool = False
    resume_from_checkpoint: Optional[str] = described(None, "A checkpoint folder, for the script to pass to train.")

    ipu_config_name: Optional[str] = described(None, "An ipu_config.json, its folder or its hub repository.")
    ipu_config_overrides: Optional[str] = described(None, "Such as 'device_iterations=4,layers_per_ipu=[3 3 3 3]'.")
    ipu_target: Optional[str] = described(None, "hardware, ipu_model or rehearsal. By default, IPUs if there are any.")
    n_ipu: Optional[int] = described(None, "The IPUs to fill with replicas.")
    compile_only: bool = described(False, "Compile for IPUs, and exit.")
    fp32: bool = described(False, "Use float32 on an IPU, instead of float16.")
    loss_scaling: Optional[float] = described(None, "The loss scale on an IPU. By default, 16 in float16.")
    auto_loss_scaling: bool = False
    gradient_checkpointing: bool = described(False, "Recompute activations layer by layer, to save memory.")
    use_cpu: bool = False
    no_cuda: bool = False
    fp16: bool = described(False, "Multiply in float16 on a CPU or GPU.")
    bf16: bool = described(False, "Multiply in bfloat16 on a CPU or GPU.")

    per_device_train_batch_size: int = described(1, "The micro-batch. The IPU config's factor multiplies it.")
    per_device_eval_batch_size: int = described(1, "The micro-batch for evaluation.")
    gradient_accumulation_steps: Optional[int] = described(None, "By default, the IPU config's.")
    num_train_epochs: float = 3.0
    max_steps: int = described(-1, "If positive, it replaces num_train_epochs.")

    optim: str = described("adamw_torch", "adamw_torch, adafactor or sgd.")
    adafactor: bool = False
    lamb: bool = described(False, "Use LAMB instead of AdamW.")
    learning_rate: float = 5e-5
    weight_decay: float = described(0.0, "For all but biases and norms.")
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: Optional[float] = described(1.0, "0 turns clipping off.")
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: Union[dict, str, None] = described(None, "A dictionary, or its JSON.")
    warmup_ratio: float = 0.0
    warmup_steps: float = described(0, "Steps, or below 1 a share of all steps. It wins over warmup_ratio.")
    label_smoothing_factor: float = 0.0

    seed: int = 42
    data_seed: Optional[int] = None
    train_sampling_strategy: str = described("random", "random, sequential or group_by_length.")
    group_by_length: bool = False
    length_column_name: str = "length"
    dataloader_drop_last: bool = False
    dataloader_num_workers: int = 0
    remove_unused_columns: bool = True
    label_names: Optional[List[str]] = None
    ignore_data_skip: bool = False

    eval_strategy: Optional[str] = described(None, "no (the default), steps or epoch.")
    evaluation_strategy: Optional[str] = described(None, "The older spelling of eval_strategy.")
    eval_steps: Optional[float] = None
    eval_delay: float = 0
    eval_on_start: bool = False
    prediction_loss_only: bool = False
    include_inputs_for_metrics: bool = False
    include_for_metrics: Optional[List[str]] = None

    log_level: str = "passive"
    logging_dir: Optional[str] = None
    logging_strategy: str = "steps"
    logging_first_step: bool = False
    logging_steps: float = 500
    disable_tqdm: Optional[bool] = None
    report_to: Optional[List[str]] = described(None, "Integrations such as tensorboard. By default, none.")
    run_name: Optional[str] = None
    project: str = "huggingface"

    save_strategy: str = described("steps", "no, steps, epoch or best.")
    save_steps: float = 500
    save_total_limit: Optional[int] = None
    save_only_model: bool = False
    load_best_model_at_end: bool = False
    metric_for_best_model: Optional[str] = None
    greater_is_better: Optional[bool] = None


@dataclass
class IgnoredArguments:
    """These change no result, or only matter along with one that is refused."""

    pad_on_batch_axis: bool = described(False, "Ignored: a short batch is always padded, and the padding dropped.")
    dataloader_mode: str = "sync"
    dataloader_pin_memory: bool = True
    dataloader_persistent_workers: bool = False
    dataloader_prefetch_factor: Optional[int] = None
    eval_accumulation_steps: Optional[int] = None
    skip_memory_metrics: bool = True
    logging_nan_inf_filter: bool = False
    log_level_replica: str = "warning"
    log_on_each_node: bool = True
    save_on_each_node: bool = False
    save_safetensors: bool = True
    torch_compile: bool = False
    local_rank: int = -1
    ddp_find_unused_parameters: Optional[bool] = None
    hub_model_id: Optional[str] = None
    hub_strategy: str = "every_save"
    hub_token: Optional[str] = field(default=None, repr=False)
    hub_private_repo: Optional[bool] = None


@dataclass
class UnsupportedArguments:
    """Each must keep its default. Its help is the remedy."""

    push_to_hub: bool = described(False, "Upload output_dir afterwards, with huggingface_hub.upload_folder.")
    lamb_no_bias_correction: bool = described(False, "Use lamb, which corrects the bias.")
    deepspeed: Optional[str] = described(None, "Use ipu_t5.Model to train on several GPUs.")
    fsdp: Optional[str] = described(None, "Use ipu_t5.Model to train on several GPUs.")
    auto_find_batch_size: bool = described(False, "Set per_device_train_batch_size.")
    fp16_full_eval: bool = described(False, "Use fp16.")
    bf16_full_eval: bool = described(False, "Use bf16.")
    tf32: Optional[bool] = described(None, "Call torch.set_float32_matmul_precision in the script.")
    full_determinism: bool = described(False, "Call transformers.enable_full_determinism in the script.")
    optim_args: Optional[str] = described(None, "Use the adam_ arguments, or pass optimizers to the trainer.")
    neftune_noise_alpha: Optional[float] = described(None, "Leave it out.")
    past_index: int = described(-1, "Leave it out.")
    debug: str = described("", "Leave it out.")
    batch_eval_metrics: bool = described(False, "Use preprocess_logits_for_metrics to save memory.")
    restore_callback_states_from_checkpoint: bool = described(False, "Leave it out: callbacks start afresh.")


@dataclass
class GenerationArguments:
    predict_with_generate: bool = described(False, "Give compute_metrics generated tokens instead of logits.")
    generation_max_length: Optional[int] = described(None, "The start token counts. By default, the model's own.")
    generation_num_beams: Optional[int] = None
    generation_config: Optional[str] = described(None, "A GenerationConfig, or its file, folder or hub repository.")
    sortish_sampler: bool = described(False, "Ignored: inputs are always sorted by length for generation.")
