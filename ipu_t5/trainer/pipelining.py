"""The models other than T5 that can be an IPU pipeline: their cut points, and what must be switched off in them."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from torch import nn

from ipu_t5.core.errors import UserError
from ipu_t5.core.logging import log
from ipu_t5.estimators.ipu.tracing import Adapt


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
