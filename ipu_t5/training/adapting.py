"""What `lora` and `variable_filter` change about a run: its network, and the settings that can go with it."""

from __future__ import annotations

from ipu_t5.checkpoints.adapters import identify_base, read_settings
from ipu_t5.checkpoints.origin import name_of
from ipu_t5.checkpoints.weights import is_adapter
from ipu_t5.errors import UserError
from ipu_t5.estimators.interface import Estimator
from ipu_t5.loading import Start
from ipu_t5.messages import log
from ipu_t5.network.adapters import has_shape_of, tunable, with_lora
from ipu_t5.network.embeddings import with_rows_apart, with_spare_rows
from ipu_t5.network.lora import LoRA
from ipu_t5.optimizers import LAMB, Adafactor, AdamW, Optimizer
from ipu_t5.seeds import derive_seed
from ipu_t5.training.repair import added_ids
from ipu_t5.training.workload import VariableFilter, as_predicate


def default_optimizer(estimator: Estimator, lora: LoRA | None) -> Optimizer:
    """Adafactor would hardly move an adapter, and what it saves in memory no longer matters."""
    return estimator.default_optimizer() if lora is None else AdamW()


def adapted(start: Start, lora: LoRA | None, optimizer: Optimizer, variable_filter: VariableFilter, seed: int) -> Start:
    """Comes after any other change to the network, since the base's fingerprint must be that of what is trained."""
    if start.resumed:
        _refuse_a_change(start, lora)
    elif start.network.lora and not (lora and has_shape_of(start.network, lora)):
        log.info(f"Merging the starting model's adapter, to train {'a new one' if lora else 'all the weights'}.")
    network = with_lora(start.network, lora, derive_seed(seed, "lora"))
    if lora is None:
        ids, is_trained = added_ids(start.origin), as_predicate(variable_filter)
        if ids and len(network.shared.weight) > len(start.network.shared.weight):
            network = with_spare_rows(network)
        # Whatever the filter freezes, a piece that the run has added would be of no use with its random rows.
        frozen = [name for name in network.tables if ids and not is_trained(f"{name}.weight")]
        return start._replace(network=with_rows_apart(network, ids, frozen))

    if network.base is None:
        network.base = identify_base(network, name_of(start.origin))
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
