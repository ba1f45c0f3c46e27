"""What `Model(lora=...)` changes about a run: its network, and the settings that can go with it."""

from __future__ import annotations

from ipu_t5.checkpoints.adapters import identify_base, read_settings
from ipu_t5.checkpoints.weights import is_adapter
from ipu_t5.errors import UserError
from ipu_t5.estimators.interface import Estimator
from ipu_t5.inspection.audit import TextPolicy
from ipu_t5.loading import Start
from ipu_t5.messages import log
from ipu_t5.network.adapters import has_shape_of, tunable, with_lora
from ipu_t5.network.lora import LoRA
from ipu_t5.optimizers import LAMB, Adafactor, AdamW, Optimizer
from ipu_t5.seeds import derive_seed
from ipu_t5.settings import instance_of


def default_optimizer(estimator: Estimator, lora: LoRA | None) -> Optimizer:
    """Adafactor would hardly move an adapter, and what it saves in memory no longer matters."""
    return estimator.default_optimizer() if lora is None else AdamW()


def check_lora(lora: LoRA | None, text_policy: TextPolicy) -> None:
    if lora is not None and instance_of("lora", lora, LoRA) and text_policy.repair_vocabulary:
        raise UserError(
            "LoRA freezes the embeddings, so it couldn't learn the characters that repair_vocabulary adds. "
            "Leave out one of the two, or start from a model whose vocabulary has been repaired."
        )


def adapted(start: Start, lora: LoRA | None, optimizer: Optimizer, seed: int) -> Start:
    """Comes after any other change to the network, since the base's fingerprint must be that of what is trained."""
    if start.resumed:
        _refuse_a_change(start, lora)
    elif start.network.lora and not (lora and has_shape_of(start.network, lora)):
        log.info(f"Merging the starting model's adapter, to train {'a new one' if lora else 'all the weights'}.")
    network = with_lora(start.network, lora, derive_seed(seed, "lora"))
    if lora is None:
        return start._replace(network=network)

    if network.base is None:
        network.base = identify_base(network, start.origin.get("init_checkpoint") or start.origin.get("model_spec"))
    trained, total = (sum(p.numel() for p in each) for each in (tunable(network).values(), network.parameters()))
    log.info(f"LoRA's adapters are {trained:,} of the {total:,} parameters.")
    if isinstance(optimizer, LAMB) or (isinstance(optimizer, Adafactor) and optimizer.multiply_by_parameter_scale):
        log.warning(
            f"{type(optimizer).__name__} sizes its steps by the weights, and half of LoRA's start at zero, so it will "
            "learn very slowly. Use AdamW, or Adafactor(multiply_by_parameter_scale=False)."
        )
    return start._replace(network=network, inherited=None)


def _refuse_a_change(start: Start, lora: LoRA | None) -> None:
    assert start.resumed
    folder, run = start.resumed.folder, start.resumed.folder.parent
    own = read_settings(folder)[0] if is_adapter(folder) else None
    if own == lora or (lora and has_shape_of(start.network, lora)):
        return
    raise UserError(
        f"{run} has been trained with lora={own}, and can't go on with lora={lora}. "
        f"Give that same setting, or finetune from {run} into a new model_dir."
    )
