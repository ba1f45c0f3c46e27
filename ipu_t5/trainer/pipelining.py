"""Preparing a model other than T5 for an IPU pipeline: its cut points, a traceable copy, and its layers' costs."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, NamedTuple, Sequence

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.core.meta_tensors import copy_module
from ipu_t5.models.costs import ActivationSizes, LayerCost, ModelProfile
from ipu_t5.nn.features import Features

Adapt = Callable[[Any], None]

_ATTENTION = "ipu_t5_eager"


class Registration(NamedTuple):
    """What `register_model` was told about a class of models."""

    layers: Sequence[str]
    adapt: Adapt | None = None

    def cut_points(self, model: nn.Module) -> list[str]:
        """The names of the layers before which a pipeline may be cut."""
        modules = dict(model.named_modules())
        for name in self.layers:
            if isinstance(modules.get(name), (nn.ModuleList, nn.Sequential)):
                return [f"{name}.{child}" for child, _ in modules[name].named_children()]
        lists = [name for name, module in modules.items() if isinstance(module, (nn.ModuleList, nn.Sequential))]
        raise UserError(
            f"{type(model).__name__} has no list of layers called {' or '.join(map(repr, self.layers))}. "
            f"Give register_model one of {lists[:10]}."
        )


_REGISTERED: dict[type | str, Registration] = {}


def register_model(model_class: type | str, layers: str | Sequence[str], adapt: Adapt | None = None) -> None:
    """Lets a class of models, and its subclasses, run as a pipeline over IPUs.

    Args:
        model_class: The class, or its name.
        layers: The name of the `ModuleList` whose entries `layers_per_ipu` counts, such as "bert.encoder.layer". Of
            several names, the first that the model has is used. What runs before the list goes on the first IPU.
        adapt: Switches off what can't be traced. It is given a copy of the model, which shares only its weights.
    """
    _REGISTERED[model_class] = Registration([layers] if isinstance(layers, str) else list(layers), adapt)


def registration_of(model: nn.Module) -> Registration | None:
    """The registration of the model's class, or of its nearest registered base class."""
    keys = (key for kind in type(model).__mro__ for key in (kind, kind.__name__))
    return next((_REGISTERED[key] for key in keys if key in _REGISTERED), None)


def _adapt_wav2vec2(model: Any) -> None:
    config, base = model.config, model.wav2vec2
    masks = config.apply_spec_augment and (config.mask_time_prob or config.mask_feature_prob)
    if masks or config.layerdrop:
        log.warning(
            "wav2vec2's random masking and layer drop are drawn on the host and can't be traced, so on an IPU it "
            "trains without them. Set apply_spec_augment=False and layerdrop=0.0 in its config for the same elsewhere."
        )
    config.apply_spec_augment, config.layerdrop = False, 0.0
    # Even at a rate of 0, the encoder draws a number and branches on it, and the convolutions ask for their input's
    # gradient. Each does so only if its own flag says training. Their dropout layers have flags of their own.
    for module in (base.encoder, base.feature_extractor):
        module.register_forward_pre_hook(_not_training)


def _not_training(module: nn.Module, inputs: tuple[object, ...]) -> None:
    module.training = False


register_model("ViTForImageClassification", ["vit.layers", "vit.encoder.layer"])  # Transformers 5 and 4.
register_model("Wav2Vec2ForSequenceClassification", "wav2vec2.encoder.layers", _adapt_wav2vec2)
register_model("BertForSequenceClassification", "bert.encoder.layer")
register_model("RobertaForSequenceClassification", "roberta.encoder.layer")
register_model("XLMRobertaForSequenceClassification", "roberta.encoder.layer")
register_model("DistilBertForSequenceClassification", "distilbert.transformer.layer")


def traceable_copy(model: nn.Module, adapt: Adapt | None) -> nn.Module:
    """A copy that poptorch can trace, sharing the model's `Parameter`s. The user's own model is never changed."""
    traceable = copy_module(model)
    # Transformers 4.46 has only plain attention beside torch 2.0.1. Later releases can be told to use it.
    if isinstance(traceable, transformers.PreTrainedModel) and hasattr(transformers, "AttentionMaskInterface"):
        transformers.AttentionInterface.register(_ATTENTION, _eager_attention)
        transformers.AttentionMaskInterface.register(_ATTENTION, _traceable_mask)
        traceable.config._attn_implementation = _ATTENTION
    if adapt:
        adapt(traceable)
    return traceable


def freeze_in_copy(traceable: nn.Module, names: list[str]) -> None:
    """Freezes parameters in a copy, without freezing those of the model that it shares them with."""
    for name in names:
        parent, _, own = name.rpartition(".")
        setattr(traceable.get_submodule(parent), own, nn.Parameter(traceable.get_parameter(name).detach(), False))


class TraceableCalls(TorchFunctionMode):
    """Replaces two calls that an IPU lacks with their equals."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__setitem__" and getattr(args[1], "dtype", None) == torch.bool and not torch.is_tensor(args[2]):
            target, mask, value = args
            target.masked_fill_(mask.reshape(*mask.shape, *[1] * (target.dim() - mask.dim())), value)
            return None
        return (_weight_norm if name == "_weight_norm" else func)(*args, **(kwargs or {}))


def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    wide = direction.float()
    others = [axis for axis in range(direction.dim()) if axis != dim]
    return (wide * length.float() * (wide * wide).sum(others, keepdim=True).rsqrt()).to(direction.dtype)


def _eager_attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls the `eager_attention_forward` of the model's own source file."""
    files = (sys.modules[kind.__module__] for kind in type(module).__mro__)
    file = next(file for file in files if hasattr(file, "eager_attention_forward"))
    return file.eager_attention_forward(module, *args, **kwargs)


def _traceable_mask(**arguments: Any) -> Tensor | None:
    """The usual mask, except that the host never reads it to see whether it could be left out."""
    if arguments.get("attention_mask") is not None:
        arguments["allow_is_bidirectional_skip"] = False
    return transformers.masking_utils.eager_mask(**arguments)


class _LayerMeter:
    """Adds up the weights, activations and multiplications of what has run since the last cut point."""

    def __init__(self, module: str, group: str, received: int):
        self.module = module
        self.group = group
        self.received = received  # The number of values in its inputs.
        self.parameters: set[nn.Parameter] = set()
        self.multiplications = self.activations = 0

    def add(self, module: nn.Module, output: object) -> None:
        self.parameters.update(module.parameters(recurse=False))
        if torch.is_tensor(output) and not any(module.children()):
            self.activations += output.numel()
            if isinstance(module, (nn.Linear, nn.Conv1d, nn.Conv2d)):
                self.multiplications += output.numel() * module.weight[0].numel()

    def cost(self, counted: set[nn.Parameter]) -> LayerCost:
        own = self.parameters - counted
        count = sum(p.numel() for p in own)
        trained = sum(p.numel() for p in own if p.requires_grad)
        costs = self.multiplications, ActivationSizes(self.received), ActivationSizes(self.activations)
        return LayerCost(self.module, self.group, count, trained, *costs, output=self.received)


def measure_profile(module: nn.Module, cut_points: Sequence[str], row: Features) -> ModelProfile:
    """Measures the planner's profile of a model, by running one row through it on the host.

    It leaves hooks on `module`, so give it a copy. Attention's scores aren't counted.
    """
    meters = [_LayerMeter("", "embedding", 0)]
    finished: list[str] = []

    def before(name: str, part: nn.Module, inputs: tuple[object, ...]) -> None:
        received = sum(x.numel() for x in inputs if torch.is_tensor(x))
        if name in cut_points:
            meters.append(_LayerMeter(name, "layers", received))
        elif cut_points[-1] in finished and meters[-1].group != "head" and list(part.parameters(recurse=False)):
            meters.append(_LayerMeter(name, "head", received))

    def after(name: str, part: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        finished.append(name)
        # A container's own weights, such as ViT's class token, belong to where it ends.
        meters[-1].add(part, output)

    for name, part in module.named_modules():
        part.register_forward_pre_hook(functools.partial(before, name))
        part.register_forward_hook(functools.partial(after, name))
    with torch.no_grad():
        module.eval()(**row)

    if [meter.module for meter in meters if meter.group == "layers"] != list(cut_points):
        raise UserError(
            f"The layers {cut_points[0]} to {cut_points[-1]} don't each run once, in order, so they can't be a "
            "pipeline. Register another list, or use force_to_pipelined=True with no registration."
        )
    if meters[-1].group != "head":
        meters.append(_LayerMeter("", "head", 0))
    embedding, *layers, head = meters
    tied = bool(embedding.parameters & head.parameters)
    return ModelProfile(
        embedding.cost(set()), [x.cost(set()) for x in layers], head.cost(embedding.parameters), tied, 1
    )
