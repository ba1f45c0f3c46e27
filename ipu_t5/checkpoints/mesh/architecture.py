"""The T5 that a Mesh model's gin bindings, or the shapes of its tensors, describe."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ipu_t5.checkpoints.gin_parser import Binding, Bindings, Reference, Unbound, map_leaves
from ipu_t5.checkpoints.mesh.variables import variable_names
from ipu_t5.core.errors import UserError

STACKS = ("encoder", "decoder")

_LAYERS = {
    "encoder": ["SelfAttention", "DenseReluDense"],
    "decoder": ["SelfAttention", "EncDecAttention", "DenseReluDense"],
}
_NORM, _DROPOUT = "sublayer_rms_norm", "sublayer_dropout"
_OFF = (None, False)
# Bindings that shape the forward pass, each with the values that make it a T5's. A reference stands as its name.
T5_BINDINGS: Mapping[str, Sequence[Any]] = {
    "run.model_type": ["bitransformer"],
    "MtfModel.model_type": ["bitransformer"],
    "Bitransformer.shared_embedding": [True],
    "make_bitransformer.encoder_name": ["encoder"],
    "make_bitransformer.decoder_name": ["decoder"],
    "shift_targets.bos_id": [0],
    "shift_targets.eos_id": [1],
    "make_layer_stack.block_scope": [True],
    "LayerStack.sublayers_initial": [None, [_DROPOUT]],
    "LayerStack.sublayers_per_layer": [None, [_NORM, "sublayer_call_layer", _DROPOUT, "sublayer_residual"]],
    "LayerStack.sublayers_final": [None, [_NORM, _DROPOUT]],
    "SelfAttention.relative_attention_type": ["bias_shared"],
    "SelfAttention.combine_dims": [True],
    "SelfAttention.fold_scaling_into_initializer": [True],
    "SelfAttention.attention_kwargs": [None, {}],
    **dict.fromkeys(
        """
        run.ensemble_inputs MtfModel.ensemble_inputs tpu_mesh_shape.ensemble_parallelism Unitransformer.ensemble
        Unitransformer.positional_embedding Unitransformer.sinusoid_positional_embedding
        Unitransformer.input_full_attention SelfAttention.attention_func SelfAttention.keep_query_heads_dims
        SelfAttention.num_memory_heads SelfAttention.shared_kv SelfAttention.use_hyperprompt
        EncDecAttention.relative_attention_type DenseReluDense.use_bias unit_scaling_convention.value
        VocabEmbedding.scale_variable_like_classifier_weights
        """.split(),  # noqa: SIM905
        _OFF,
    ),
}
# `Architecture`'s fields, each with the bindings that set it.
SETTINGS: Mapping[str, Sequence[str]] = {
    "d_model": ["Unitransformer.d_model"],
    "d_ff": ["DenseReluDense.hidden_size"],
    "d_kv": ["SelfAttention.key_value_size"],
    "num_heads": ["SelfAttention.num_heads"],
    "num_layers": ["make_layer_stack.num_layers"],
    "num_decoder_layers": ["make_layer_stack.num_layers"],
    "relative_attention_num_buckets": ["SelfAttention.relative_attention_num_buckets"],
    "feed_forward_proj": ["DenseReluDense.activation"],
    "tie_word_embeddings": ["Unitransformer.shared_embedding_and_softmax_weights"],
    "layer_norm_epsilon": ["sublayer_rms_norm.epsilon", "LayerStack.norm_epsilon"],
}
DROPOUT_RATES = [f"{name}.dropout_rate" for name in ("DenseReluDense", "SelfAttention", "LayerStack", _DROPOUT)]
_STACK_OF_FIELD = {"num_layers": "encoder", "num_decoder_layers": "decoder", "tie_word_embeddings": "decoder"}
# An ungated GELU is missing because Mesh's is the tanh approximation, and Transformers' is exact.
_ACTIVATIONS = {
    "relu": "relu",
    "swish": "silu",
    "gelu linear": "gated-gelu",
    "relu linear": "gated-relu",
    "swish linear": "gated-silu",
}


def check_supported_values(bindings: Bindings, allowed: Mapping[str, Sequence[Any]], remedy: str) -> None:
    """Checks that each of the `allowed` keys is unbound or has one of its values, in both stacks."""
    for key, values in allowed.items():
        for stack in STACKS:
            _check_binding(bindings, key, stack, values, remedy)


def settings_from_gin(bindings: Bindings) -> dict[str, Any]:
    """The fields of `Architecture` that are bound. It refuses a model that isn't a T5."""
    remedy = "It runs encoder-decoders of T5 1.0's and 1.1's design, and Mesh's other models need Mesh."
    check_supported_values(bindings, T5_BINDINGS, remedy)
    for stack, layers in _LAYERS.items():
        _check_binding(bindings, "make_layer_stack.layers", stack, [layers], remedy)
    activations = [*(name.split() for name in _ACTIVATIONS), "relu", "swish"]
    check_supported_values(bindings, {"DenseReluDense.activation": activations}, remedy)
    found = {field: common_bound_value(bindings, keys, _STACK_OF_FIELD.get(field)) for field, keys in SETTINGS.items()}
    if activation := found["feed_forward_proj"]:
        found["feed_forward_proj"] = _ACTIVATIONS[activation if isinstance(activation, str) else " ".join(activation)]
    return {field: value for field, value in found.items() if value is not None}


def settings_from_shapes(shapes: Mapping[str, Sequence[int]], source: str) -> dict[str, Any]:
    """The fields of `Architecture` that tensors reveal, given under our names and in our orientation."""

    def shape(*names: str) -> Sequence[int]:
        for name in names:
            if len(shapes.get(name, ())) == 2:
                return shapes[name]
        raise UserError(
            f"{source} has no matrix {variable_names(names[0])[0]}, so it isn't a whole T5 encoder-decoder. Language "
            "models, student-teacher pairs, ensembles, talking heads and mixtures of experts aren't supported."
        )

    def depth(stack: str) -> int:
        return 1 + max((int(name.split(".")[2]) for name in shapes if name.startswith(f"{stack}.block.")), default=0)

    attention, feed_forward = "encoder.block.0.layer.0.SelfAttention", "encoder.block.0.layer.1.DenseReluDense"
    vocab_size, d_model = shape("shared.weight")
    buckets, heads = shape(f"{attention}.relative_attention_bias.weight")
    return {
        "vocab_size": vocab_size,
        "d_model": d_model,
        "d_ff": shape(f"{feed_forward}.wi.weight", f"{feed_forward}.wi_0.weight")[0],
        "d_kv": shape(f"{attention}.q.weight")[0] // heads,
        "num_heads": heads,
        "num_layers": depth("encoder"),
        "num_decoder_layers": depth("decoder"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu" if f"{feed_forward}.wi_0.weight" in shapes else "relu",
        "tie_word_embeddings": "lm_head.weight" not in shapes,
    }


def disagreements(bound: Mapping[str, Any], actual: Mapping[str, Any]) -> str:
    """Describes the fields in which the two differ, or returns ""."""
    differing = [field for field in bound if field in actual and bound[field] != actual[field]]
    return ", ".join(f"{field} is {bound[field]!r} in gin and {actual[field]!r} in the weights" for field in differing)


def _check_binding(bindings: Bindings, key: str, stack: str, allowed: Sequence[Any], remedy: str) -> None:
    binding, value = bindings.find(key, stack), bindings.get(key, scope=stack)
    named = map_leaves(lambda item: item.name if isinstance(item, Reference) else item, value)
    if binding and value is not Unbound and (list(named) if isinstance(named, tuple) else named) not in allowed:
        raise UserError(f"{binding.source}: ipu_t5 doesn't support {binding._replace(value=value)}. {remedy}")


def bound_values(bindings: Bindings, keys: Sequence[str], stack: str | None = None) -> list[Binding]:
    """The bindings of `keys` that have values, with macros filled in, for one stack or both."""
    return [
        binding._replace(value=value)
        for key in keys
        for scope in ([stack] if stack else STACKS)
        if (binding := bindings.find(key, scope)) and (value := bindings.get(key, None, scope)) is not None
    ]


def common_bound_value(bindings: Bindings, keys: Sequence[str], stack: str | None = None) -> Any:
    """The value that all of these bindings share, or None if none is bound."""
    found = bound_values(bindings, keys, stack)
    for other in found[1:]:
        if other.value != found[0].value:
            raise UserError(
                f"ipu_t5 has one such setting for the whole model, but {found[0].source} has {found[0]}, and "
                f"{other.source} has {other}. Make them equal, with the macro if there is one."
            )
    return found[0].value if found else None
