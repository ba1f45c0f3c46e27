"""The sizes and options that define a T5, and their form in a Transformers `config.json`."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

from ipu_t5.core.batch import EOS_ID, PAD_ID
from ipu_t5.core.checks import check_choice, check_float, check_int, check_type
from ipu_t5.core.errors import UserError
from ipu_t5.nn.layers import ACTIVATIONS

_CLASS_NAMES = {"t5": "T5ForConditionalGeneration", "mt5": "MT5ForConditionalGeneration"}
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
            head's is, as in Mesh.
        layer_norm_epsilon: Added to the mean square in each layer norm.
        dropout_rate: The rate of every dropout in training.
        model_type: "t5" or "mt5", which decides the class that Transformers loads it as.
        cut_cross_attention: As in CAE-T5, the decoder has no cross-attention. The encoder's output at the first token
            goes through a dense layer, and is added to each of the decoder's inputs.
        attribute_embeddings: The number of attributes that each stack has an embedding for. 0 means none.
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

    def __post_init__(self) -> None:
        if self.num_decoder_layers is None:
            object.__setattr__(self, "num_decoder_layers", self.num_layers)
        if self.scale_decoder_outputs is None:
            object.__setattr__(self, "scale_decoder_outputs", self.tie_word_embeddings)
        for name, maximum in _SIZES.items():
            object.__setattr__(self, name, check_int(name, getattr(self, name), maximum=maximum))
        # The encoder's buckets are for two directions, and in each, half are exact and the rest reach the distance.
        buckets = check_int("relative_attention_num_buckets", self.relative_attention_num_buckets, minimum=4)
        check_int(
            "relative_attention_max_distance", self.relative_attention_max_distance, buckets // 2 + 1, _MAX_DISTANCE
        )
        check_choice("feed_forward_proj", self.feed_forward_proj, tuple(ACTIVATIONS))
        check_choice("model_type", self.model_type, tuple(_CLASS_NAMES))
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

    def with_dropout(self, rate: float | None) -> Architecture:
        """A copy with this dropout rate. None keeps its own."""
        return self if rate is None else dataclasses.replace(self, dropout_rate=rate)

    def settings(self) -> dict[str, Any]:
        """The arguments that make it, less CAE-T5's where those are off."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if value or name not in _CAE_SETTINGS}

    def differences(self, other: Architecture) -> str:
        """Describes the settings that would give `other` different parameters, or returns ""."""
        names = [name for name in (*_SIZES, "feed_forward_proj") if getattr(self, name) != getattr(other, name)]
        return ", ".join(f"{name} {getattr(self, name)} against {getattr(other, name)}" for name in names)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Architecture:
        """Reads the dictionary form of a `T5Config` or `MT5Config`, from Transformers 4 or 5, or of `to_config`."""
        model_type = config.get("model_type", "t5")
        if model_type in KINDS and model_type != PLAIN:
            model_type = config.get("variant_of")
        if model_type not in _CLASS_NAMES:
            raise UserError(f"A {model_type!r} model isn't a T5. Use T5, T5 1.1, Flan-T5, mT5 or ByT5.")
        # Transformers 5 always says that the head is tied, and keeps the truth in `scale_decoder_outputs`.
        tied = model_type == "t5" and config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
        given = {field.name: config[field.name] for field in dataclasses.fields(cls) if field.name in config}
        return cls(**{**given, "model_type": model_type, "tie_word_embeddings": tied, "scale_decoder_outputs": tied})

    def to_config(self, kind: str | None = None) -> dict[str, Any]:
        """The contents of a `config.json`, for a saved model of one of the `KINDS`. None means its own."""
        kind = kind or self.kind
        # A `model_type` that Transformers doesn't know keeps it from taking a changed network for a T5.
        identity: dict[str, Any] = (
            {"architectures": [_CLASS_NAMES[self.model_type]]}
            if kind == PLAIN
            else {"model_type": kind, "variant_of": self.model_type}
        )
        return {
            **self.settings(),
            **identity,
            # Transformers 4 scales the decoder's output exactly when this is true.
            "tie_word_embeddings": self.scale_decoder_outputs,
            "is_encoder_decoder": True,
            "decoder_start_token_id": PAD_ID,
            "pad_token_id": PAD_ID,
            "eos_token_id": EOS_ID,
        }
