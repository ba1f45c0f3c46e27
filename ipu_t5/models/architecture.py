"""The sizes and options that define a T5, and their form in a Transformers `config.json`."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

from ipu_t5.core.checks import check_choice, check_float, check_int, check_type
from ipu_t5.core.errors import UserError

CLASS_NAMES = {name: f"{name.upper()}ForConditionalGeneration" for name in ("t5", "mt5", "umt5")}
# Where an `MT5Config`'s and a `UMT5Config`'s defaults aren't a `T5Config`'s.
_MULTILINGUAL_DEFAULTS = {
    "vocab_size": 250112,
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "feed_forward_proj": "gated-gelu",
}
# From Transformers' names for an activation to those of `nn.layers.ACTIVATIONS`.
_ACTIVATIONS = {
    "relu": "relu",
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
}
_FEED_FORWARD_KINDS = ("relu", "gelu", "silu", "gated-relu", "gated-gelu", "gated-silu")
_SPECIAL_IDS = ("pad_token_id", "eos_token_id", "decoder_start_token_id")
# The sizes that decide the parameters, and the most that each may be: several times any released T5's.
_SIZES = {
    "vocab_size": 2**22,
    "d_model": 2**15,
    "d_kv": 2**12,
    "d_ff": 2**18,
    "num_heads": 2**10,
    "num_layers": 2**10,
    "num_decoder_layers": 2**10,
    "relative_attention_num_buckets": 2**12,
}
_MAX_PARAMETERS = 10**11
_MAX_DISTANCE = 2**24
_MAX_ATTRIBUTES = 2**16
_CAE_SETTINGS = ("cut_cross_attention", "attribute_embeddings")  # With either on, it isn't Transformers' T5.

UNQUANTIZED = "Use the model that they were made from. On a CPU, precision='int8' quantizes that as it loads."

# The kinds of saved model.
PLAIN = "t5"
CAE = "cae_t5"
LORA = "lora_t5"  # Only adapters, for either of the others.
KINDS = (PLAIN, CAE, LORA)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A T5's shape, in Transformers' terms. The defaults are t5-small's.

    T5 1.1 has `feed_forward_proj="gated-gelu"` and `tie_word_embeddings=False`.

    Args:
        vocab_size: The rows of the embedding table, which may be more than the vocabulary has ids.
        d_model: The width of the residual stream.
        d_kv: The width of each attention head.
        d_ff: The width of the feed-forward layers.
        num_heads: The attention heads in each layer.
        num_layers: The encoder's layers.
        num_decoder_layers: The decoder's layers. None means `num_layers`.
        relative_attention_num_buckets: The buckets of distances in the relative position bias.
        relative_attention_max_distance: Tokens that are this far apart, or further, share the last bucket.
        feed_forward_proj: The activation: "relu", "gelu" or "silu", or one of those after "gated-".
        tie_word_embeddings: Whether the head shares the embedding table's weights.
        scale_decoder_outputs: Whether the head's input is divided by the root of `d_model`. None means that only a tied
            head's is, as in Mesh. An mT5's never is.
        layer_norm_epsilon: Added to the mean square in each layer norm.
        dropout_rate: The rate of every dropout in training.
        model_type: "t5", "mt5" or "umt5", which decides the class that Transformers loads it as. In UMT5, each layer
            has a position bias of its own.
        cut_cross_attention: As in CAE-T5, the decoder has no cross-attention. The encoder's output at the first token
            goes through a dense layer, and is added to each of the decoder's inputs.
        attribute_embeddings: The number of attributes that each stack has an embedding for. 0 means none.
        dense_act_fn: Transformers' name for an activation that replaces the one in `feed_forward_proj`, such as
            "gelu_new". None keeps that one.
        pad_token_id: The id that pads a batch.
        eos_token_id: The id that ends a text.
        decoder_start_token_id: The id that the decoder reads first.
    """

    vocab_size: int = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_heads: int = 8
    num_layers: int = 6
    num_decoder_layers: int | None = None
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    feed_forward_proj: str = "relu"
    tie_word_embeddings: bool = True
    scale_decoder_outputs: bool | None = None
    layer_norm_epsilon: float = 1e-6
    dropout_rate: float = 0.1
    model_type: str = "t5"
    cut_cross_attention: bool = False
    attribute_embeddings: int = 0
    dense_act_fn: str | None = None
    pad_token_id: int = 0
    eos_token_id: int = 1
    decoder_start_token_id: int = 0

    def __post_init__(self) -> None:
        if self.num_decoder_layers is None:
            object.__setattr__(self, "num_decoder_layers", self.num_layers)
        if self.scale_decoder_outputs is None:
            object.__setattr__(self, "scale_decoder_outputs", self.tie_word_embeddings)
        if self.model_type == "mt5":  # Transformers' class never scales, and a saved mT5 is read back so.
            object.__setattr__(self, "scale_decoder_outputs", False)
        for name, maximum in _SIZES.items():
            object.__setattr__(self, name, check_int(name, getattr(self, name), maximum=maximum))
        # The encoder's buckets are for two directions, and in each, half are exact and the rest reach the distance.
        buckets = check_int("relative_attention_num_buckets", self.relative_attention_num_buckets, minimum=4)
        check_int(
            "relative_attention_max_distance", self.relative_attention_max_distance, buckets // 2 + 1, _MAX_DISTANCE
        )
        check_choice("feed_forward_proj", self.feed_forward_proj, _FEED_FORWARD_KINDS)
        if self.dense_act_fn is not None:
            check_choice("dense_act_fn", self.dense_act_fn, tuple(_ACTIVATIONS))
        for name in _SPECIAL_IDS:
            object.__setattr__(self, name, check_int(name, getattr(self, name), 0, self.vocab_size - 1))
        check_choice("model_type", self.model_type, tuple(CLASS_NAMES))
        check_float("layer_norm_epsilon", self.layer_norm_epsilon, below=1)
        check_float("dropout_rate", self.dropout_rate, below=1)
        for name in ("tie_word_embeddings", "scale_decoder_outputs", "cut_cross_attention"):
            check_type(name, getattr(self, name), bool)
        check_int("attribute_embeddings", self.attribute_embeddings, minimum=0, maximum=_MAX_ATTRIBUTES)
        self._check_size()

    def _check_size(self) -> None:
        layers = self.num_layers + self.decoder_layers
        attention = 4 * self.d_attention * (layers + self.decoder_layers)
        feed_forward = (3 if self.is_gated else 2) * self.d_ff * layers
        parameters = self.d_model * (
            attention + feed_forward + (1 if self.tie_word_embeddings else 2) * self.vocab_size
        )
        if parameters > _MAX_PARAMETERS:
            raise UserError(
                f"This Architecture has about {parameters / 1e9:,.0f} billion parameters, and the limit is "
                f"{_MAX_PARAMETERS / 1e9:.0f} billion. Lower d_model, d_ff, num_heads or num_layers."
            )

    @property
    def kind(self) -> str:
        """`PLAIN`, which Transformers can compute, or `CAE`."""
        return CAE if any(getattr(self, name) for name in _CAE_SETTINGS) else PLAIN

    @property
    def decoder_layers(self) -> int:
        """`num_decoder_layers`, as a plain int."""
        return self.num_decoder_layers or self.num_layers

    @property
    def d_attention(self) -> int:
        """The width of all heads together, which need not equal `d_model`."""
        return self.num_heads * self.d_kv

    @property
    def is_gated(self) -> bool:
        """Whether the feed-forward layers have a gate, and so three matrices."""
        return self.feed_forward_proj.startswith("gated")

    @property
    def activation(self) -> str:
        """The feed-forward layers' activation: "relu", "gelu", "gelu_tanh" or "silu"."""
        return _ACTIVATIONS[self.dense_act_fn or _implied_activation(self.feed_forward_proj)]

    @property
    def shares_position_bias(self) -> bool:
        """Whether all the layers of a stack use its first layer's position bias."""
        return self.model_type != "umt5"

    @property
    def special_ids(self) -> dict[str, int]:
        """The ids for padding, the end and the start, under their names in a config."""
        return {name: getattr(self, name) for name in _SPECIAL_IDS}

    def with_dropout(self, rate: float | None) -> Architecture:
        """A copy with this dropout rate. None keeps its own."""
        return self if rate is None else dataclasses.replace(self, dropout_rate=rate)

    def settings(self) -> dict[str, Any]:
        """The arguments that make it, less those that few models have, where they are at their defaults."""
        rare = (*_CAE_SETTINGS, "dense_act_fn", *_SPECIAL_IDS)
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {field.name: x for field, x in values.items() if x != field.default or field.name not in rare}

    def differences(self, other: Architecture) -> str:
        """Describes the settings that would give `other` different parameters, or returns ""."""
        names = [name for name in (*_SIZES, "feed_forward_proj") if getattr(self, name) != getattr(other, name)]
        if self.shares_position_bias != other.shares_position_bias:
            names.append("model_type")
        return ", ".join(f"{name} {getattr(self, name)} against {getattr(other, name)}" for name in names)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Architecture:
        """Reads the dictionary form of a T5's config, from Transformers 4 or 5, or of `to_config`."""
        model_type = config.get("model_type", "t5")
        if model_type in KINDS and model_type != PLAIN:
            model_type = config.get("variant_of")
        if model_type not in tuple(CLASS_NAMES):
            raise UserError(
                f"A {model_type!r} model isn't a T5 that ipu_t5 has a network for, which takes a model_type of "
                f"{' or '.join(map(repr, CLASS_NAMES))}. Use such a model, or load this one with Transformers and "
                "train it with ipu_t5.trainer.IPUTrainer."
            )
        if quantization := config.get("quantization_config"):
            method = quantization.get("quant_method") if isinstance(quantization, dict) else None
            raise UserError(f"Its weights are quantized{f', by {method}' if method else ''}. {UNQUANTIZED}")
        if model_type != "t5":
            config = {**_MULTILINGUAL_DEFAULTS, **config}
        # Transformers 5 always says that the head is tied, and keeps the truth in `scale_decoder_outputs`.
        tied = model_type != "mt5" and config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
        names = [field.name for field in dataclasses.fields(cls) if field.name not in _SPECIAL_IDS]
        given = {name: config[name] for name in names if name in config}
        given.update(_feed_forward_settings(config), **_special_ids(config))
        return cls(**{**given, "model_type": model_type, "tie_word_embeddings": tied, "scale_decoder_outputs": tied})

    def to_config(self, kind: str | None = None) -> dict[str, Any]:
        """The contents of a `config.json`, for a saved model of one of the `KINDS`. None means its own."""
        kind = kind or self.kind
        # A `model_type` that Transformers doesn't know keeps it from taking a changed network for a T5.
        identity: dict[str, Any] = (
            {"architectures": [CLASS_NAMES[self.model_type]]}
            if kind == PLAIN
            else {"model_type": kind, "variant_of": self.model_type}
        )
        return {
            **self.settings(),
            **identity,
            # Transformers 4 scales the decoder's output exactly when this is true.
            "tie_word_embeddings": self.scale_decoder_outputs,
            "is_encoder_decoder": True,
            **self.special_ids,
        }


def _implied_activation(feed_forward_proj: str) -> str:
    """The `dense_act_fn` that Transformers gives a config that has none."""
    return "gelu_new" if feed_forward_proj == "gated-gelu" else feed_forward_proj.replace("gated-", "", 1)


def _feed_forward_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """`feed_forward_proj` and `dense_act_fn`, in one form for each layer that a config can describe.

    In Transformers the first only gives the defaults of `dense_act_fn` and `is_gated_act`.
    """
    declared = str(config.get("feed_forward_proj", "relu"))
    key = "dense_act_fn" if config.get("dense_act_fn") else "feed_forward_proj"
    name = str(config.get("dense_act_fn") or _implied_activation(declared))
    if name not in _ACTIVATIONS:
        raise UserError(
            f"Its {key} is {config[key]!r}, and ipu_t5 has only the activations {', '.join(_ACTIVATIONS)}. "
            "Load this model with Transformers, and train it with ipu_t5.trainer.IPUTrainer."
        )
    is_gated = check_type("is_gated_act", config.get("is_gated_act", declared.startswith("gated-")), bool)
    activation = _ACTIVATIONS[name]
    kind = "gated-" * is_gated + activation.partition("_")[0]
    is_implied = _ACTIVATIONS[_implied_activation(kind)] == activation
    return {"feed_forward_proj": kind, "dense_act_fn": None if is_implied else name}


def _special_ids(config: Mapping[str, Any]) -> dict[str, Any]:
    """The special ids that a config gives. Without a start id, a T5 starts from its padding."""
    ids = {name: config[name] for name in _SPECIAL_IDS if config.get(name) is not None}
    ids = {name: x[0] if isinstance(x, list) and len(x) == 1 else x for name, x in ids.items()}
    return {"decoder_start_token_id": ids.get("pad_token_id", 0), **ids}
