"""From the trainer's arguments to an IPU config, a device and an adapter for the model."""

from __future__ import annotations

import inspect
from typing import Any, Sequence

from torch import nn

from ipu_t5.core.checks import check_type
from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.estimators.ipu import config as estimator_config
from ipu_t5.estimators.planning.plan import reserved
from ipu_t5.trainer.adapter import Adapter
from ipu_t5.trainer.any_model import AnyModel
from ipu_t5.trainer.arguments import IPUTrainingArguments
from ipu_t5.trainer.config import IPUConfig, parse_overrides
from ipu_t5.trainer.devices import Device, IPUs, choose_device
from ipu_t5.trainer.registry import registration_of
from ipu_t5.trainer.t5 import T5Model, network_of


def settled_config(given: estimator_config.IPUConfig | None, args: IPUTrainingArguments) -> IPUConfig:
    """A copy, with what the arguments say about it."""
    if given is None:
        given = IPUConfig.from_pretrained(args.ipu_config_name) if args.ipu_config_name else IPUConfig()
    config = IPUConfig(**check_type("ipu_config", given, estimator_config.IPUConfig).as_given())
    changes = {**parse_overrides(args.ipu_config_overrides or ""), "seed": args.seed}
    if args.gradient_accumulation_steps:
        changes["gradient_accumulation_steps"] = args.gradient_accumulation_steps
    if args.auto_loss_scaling:
        changes["auto_loss_scaling"] = True
    if args.gradient_checkpointing:
        changes["recompute_checkpoint_every_layer"] = True
    config.update(changes)
    for prefix in ("", "inference_") if args.n_ipu else ():
        width = reserved(getattr(config, f"{prefix}ipus_per_replica"))
        if not args.n_ipu or args.n_ipu % width:
            raise UserError(f"A replica takes {width} IPUs, so n_ipu must be a multiple of that, not {args.n_ipu}.")
        if f"{prefix}replication_factor" not in changes:
            config.update({f"{prefix}replication_factor": args.n_ipu // width})
    return config


def place_model(
    model: nn.Module, config: IPUConfig, args: IPUTrainingArguments, label_names: Sequence[str], force: bool
) -> tuple[Device, Adapter]:
    network = network_of(model)
    device = choose_device(args, config, is_t5=network is not None)
    if isinstance(device, IPUs) and network is None and registration_of(model) is None:
        device = choose_device(args, _on_one_ipu(config, type(model).__name__, force), is_t5=False)
    model.float()  # The host's weights are float32 on every device. An IPU has a copy in its own precision.
    log.info(f"Running on {device.describe()}.")
    if network is None:
        return device, AnyModel(model, device, args, label_names)
    return device, T5Model(model, network, device, args)


def fingerprint(model: nn.Module) -> list[Any]:
    return [(id(parameter), parameter.shape, parameter.dtype) for parameter in model.parameters()]


def argument_names(model: Any) -> list[str]:
    """Of the model's `forward`, seen through a PEFT wrapper."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return list(inspect.signature(model.forward).parameters)


def default_label_names(model: nn.Module) -> list[str]:
    names = [name for name in argument_names(model) if "label" in name or name in ("start_positions", "end_positions")]
    return names or ["labels"]


def _on_one_ipu(config: IPUConfig, name: str, force: bool) -> IPUConfig:
    if not force:
        raise UserError(
            f"{name} has no cut points for an IPU pipeline. Name its list of layers, as in "
            f"ipu_t5.trainer.register_model({name}, layers='encoder.layers'), or pass force_to_pipelined=True to put "
            "it whole on one IPU, or set use_cpu=True."
        )
    log.info(f"{name} isn't registered, so each replica is one IPU.")
    layout = ("layers_per_ipu", "ipus_per_replica", "splits_per_ipu")
    values = config.as_given()
    per_ipu = [name for name, value in values.items() if name.endswith(layout) or isinstance(value, list)]
    kept = {name: value for name, value in values.items() if name not in per_ipu}
    return IPUConfig(**kept, layers_per_ipu=[1])
