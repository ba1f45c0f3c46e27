"""Mesh's bindings, checked, and translated into the arguments of `Model` and its methods."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable, Iterator, Sequence

from ipu_t5 import schedules
from ipu_t5.checkpoints.gin_parser import Binding, Bindings, Macro, Reference, Unbound, map_leaves
from ipu_t5.checkpoints.mesh.architecture import (
    DROPOUT_RATES,
    check_supported_values,
    common_bound_value,
    settings_from_gin,
)
from ipu_t5.checkpoints.mesh.variables import variable_names
from ipu_t5.compat.mesh import binding_rules, gin_bridge
from ipu_t5.compat.released_models import log_once
from ipu_t5.config import gin_internals
from ipu_t5.config.registry import bindings_of, default_estimator
from ipu_t5.core.checks import check_float
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import feature_lengths
from ipu_t5.core.tensorflow import seqio
from ipu_t5.data import registry
from ipu_t5.data.checks.text_policy import TextPolicy
from ipu_t5.data.vocabularies import ModelsOwnVocabulary
from ipu_t5.estimators.pytorch.estimator import TorchEstimator
from ipu_t5.optim.optimizers import Adafactor
from ipu_t5.training.objective import Objective, VariableFilter, as_predicate

IGNORED_DEVICES = "TPU and mesh settings are ignored: ipu_t5 runs on the best device that it finds."

_REMEDY = "Remove it, or see docs/migrating.md."
_CONSTANT_RATE = "constant_learning_rate.learning_rate"
_SCHEDULES: dict[str, Callable[..., Any]] = {
    "learning_rate_schedule_noam": schedules.Noam,
    "truncated_rsqrt": schedules.TruncatedRsqrt,
    "linear_warmup": schedules.LinearWarmup,
    "linear_decay": schedules.LinearDecay,
    "linear_decay_learning_rate": schedules.LinearDecayRate,
    "constant_learning_rate": lambda learning_rate=None: check_float(_CONSTANT_RATE, learning_rate),
    "constant": lambda value=1.0: value,
    "product_learning_rate": lambda factors=(): factors,
}
_BINDABLE_MODEL_ARGUMENTS = ("Model.estimator", "Model.text_policy", "Model.objective")


def is_unknown(binding: Binding) -> bool:
    """Whether a binding configures, or gives to a real configurable, something that no loaded code defines."""
    if not binding.argument or binding.name in binding_rules.CONFIGURABLES:
        return False
    leaves: list[Any] = []
    map_leaves(leaves.append, binding.value)
    selectors = [binding.selector, *(leaf.selector for leaf in leaves if isinstance(leaf, Reference))]
    return not all(gin_bridge.is_configurable(selector.rpartition("/")[2]) for selector in selectors)


class MeshConfig:
    """A job's Mesh bindings. Making one refuses those that no job could honour. Read its values inside `applied`."""

    def __init__(self, bindings: Bindings):
        self.bindings = bindings
        self._real = [
            binding for binding in bindings if binding.argument and binding.name not in binding_rules.CONFIGURABLES
        ]
        self.architecture = settings_from_gin(bindings)
        for binding in bindings:
            if is_unknown(binding):
                raise UserError(f"{binding.source}: ipu_t5 doesn't support {binding}. {_REMEDY}")
            if binding.argument and binding.name in binding_rules.CONFIGURABLES:
                binding_rules.check_known(binding)
            elif "Model" in binding.selector.split(".") and binding.key not in _BINDABLE_MODEL_ARGUMENTS:
                raise UserError(f"{binding.source}: {binding} is for the ipu-t5 command. Use Mesh's name for it here.")
            if binding_rules.matches_any(binding, binding_rules.DEVICE_BINDINGS):
                log_once(IGNORED_DEVICES)

    @contextlib.contextmanager
    def applied(self, training: bool) -> Iterator[None]:
        """Checks the values for training or for inference, and gives gin the real configurables' bindings meanwhile."""
        check_supported_values(
            self.bindings, binding_rules.TRAINING_VALUES if training else binding_rules.INFERENCE_VALUES, _REMEDY
        )
        with gin_bridge.applied(self.bindings, self._real):
            yield

    def get(self, key: str, default: Any = None) -> Any:
        """The evaluated value of "configurable.argument", or of a macro."""
        return gin_bridge.evaluate(self._unevaluated(key, default))

    def required(self, key: str, what: str) -> Any:
        """As `get`, but without a value it asks the user to say `what`."""
        value = self.bindings.get(key, None)
        if value is None:
            binding = self.bindings.find(key)
            name = binding.value.name if binding and isinstance(binding.value, Macro) else key
            raise UserError(f"Say {what}, as in --gin_param=\"{name} = '...'\".")
        return gin_bridge.evaluate(value)

    def reference_name(self, key: str) -> str | None:
        """The name of the configurable that `key` refers to."""
        value = self.bindings.get(key)
        return value.name if isinstance(value, Reference) else None

    def lengths(self) -> dict[str, int]:
        return feature_lengths(self.get("run.sequence_length"))

    def vocabulary(self) -> seqio.Vocabulary | None:
        """The vocabulary of the Task that gin names, for text from no Task. None leaves it to the model."""
        return _vocabulary_of(self.bindings.get("get_vocabulary.mixture_or_task_name", None))

    def training_settings(self) -> dict[str, Any]:
        """The keyword arguments of `Model`, with Mesh's defaults."""
        given = {"estimator": estimator} if (estimator := self._micro_batching()) else {}
        return {
            **given,
            "text_policy": text_policy(),
            "batch_size": self.get("run.batch_size", ("tokens_per_replica", 2048)),
            "sequence_length": self.lengths(),
            "pack": self.get("mesh_train_dataset_fn.pack", True),
            "learning_rate_schedule": self._schedule(self._unevaluated("run.learning_rate_schedule", None)),
            "optimizer": self._optimizer(),
            "dropout_rate": common_bound_value(self.bindings, DROPOUT_RATES),
            "variable_filter": _filter_on_mesh_names(self.get("run.variable_filter")),
            "save_checkpoints_steps": self.get("run.save_checkpoints_steps", 5000),
            "keep_checkpoint_max": self.get("run.keep_checkpoint_max") or None,
            "seed": self.get("mesh_train_dataset_fn.seed") or 0,
            "objective": self._objective(),
        }

    def decoding(self, **given: Any) -> dict[str, Any]:
        """The decoding options of `Model.predict` and `Model.eval`: those `given`, over those bound."""
        names = {"keep_top_k": "sampling_keep_top_k", "max_length": "max_decode_length"}
        bound = {
            name: self.get(f"decode.{names.get(name, name)}", Unbound)
            for name in ("beam_size", "alpha", "temperature", *names)
        }
        options = {name: value for name, value in {**bound, **given}.items() if value is not Unbound}
        if not options.get("temperature") and options.get("beam_size", 1) == 1:
            options.pop("keep_top_k", None)  # Mesh takes the likeliest token then, whatever this is.
        return options

    def _unevaluated(self, key: str, default: Any, scope: str = "") -> Any:
        binding = self.bindings.find(key, scope)
        return default if binding is None else self.bindings.resolved(binding.value)

    def _arguments(
        self, name: str, arguments: Sequence[str], scope: str = "", convert: Callable[[Any], Any] = gin_bridge.evaluate
    ) -> dict[str, Any]:
        values = {argument: self._unevaluated(f"{name}.{argument}", Unbound, scope) for argument in arguments}
        return {name: convert(value) for name, value in values.items() if value is not Unbound}

    def _schedule(self, value: Any) -> Any:
        def convert(item: Any) -> Any:
            if not isinstance(item, Reference) or item.name not in _SCHEDULES:
                return gin_bridge.evaluate(item)
            arguments = binding_rules.SCHEDULE_ARGUMENTS[item.name].split()
            scope = item.selector.rpartition("/")[0]
            as_mesh = {"global_step": True} if item.name.startswith("linear_") else {}
            return _SCHEDULES[item.name](**self._arguments(item.name, arguments, scope, self._schedule), **as_mesh)

        return map_leaves(convert, Reference("learning_rate_schedule_noam") if value is None else value)

    def _objective(self) -> Objective:
        """Any that is bound, such as CAE-T5's recipe, with Mesh's settings of the loss."""
        bound = gin_internals.evaluate(bindings_of("Model").get("objective"))
        given = self._arguments("Unitransformer", ["z_loss", "label_smoothing"], "decoder")
        return dataclasses.replace(bound, **given) if bound else Objective(**given)

    def _optimizer(self) -> Any:
        chosen = self._unevaluated("run.optimizer", None)
        if chosen is not None and self.reference_name("run.optimizer") != "AdafactorOptimizer":
            if isinstance(chosen, Reference) and not gin_bridge.is_configurable(chosen.selector):
                raise UserError(f"Of Mesh's optimizers ipu_t5 has only Adafactor, not {chosen}. Try @ipu_t5.AdamW().")
            return gin_bridge.evaluate(chosen)
        arguments = self._arguments("AdafactorOptimizer", binding_rules.ADAFACTOR_ARGUMENTS.split())
        return Adafactor(**arguments, decay_exponent=self.get("adafactor_decay_rate_pow.exponent", 0.8))

    def _micro_batching(self) -> TorchEstimator | None:
        """A `TorchEstimator` with Mesh's micro-batch size. Other estimators plan their own, for the same gradients."""
        tokens = self.get("serialize_num_microbatches.tokens_per_microbatch_per_replica")
        if not tokens or bindings_of("Model").get("estimator"):
            return None
        estimator = default_estimator()
        if type(estimator) is not TorchEstimator or estimator.micro_batch_size:
            return None
        return dataclasses.replace(estimator, micro_batch_size=max(1, tokens // max(self.lengths().values())))


def text_policy() -> TextPolicy:
    """The bound text policy. The T5 library never changes a vocabulary, so here that takes a binding."""
    bound = bindings_of("Model").get("text_policy")
    policy = gin_internals.evaluate(bound) or TextPolicy()
    return dataclasses.replace(policy, repair_vocabulary=bool(policy.repair_vocabulary))


def _filter_on_mesh_names(variable_filter: VariableFilter) -> Callable[[str], bool] | None:
    if variable_filter is None:
        return None
    matches = as_predicate(variable_filter)
    return lambda parameter: any(matches(_Variable(name)) for name in variable_names(parameter))


class _Variable(str):
    """A variable's name, with a `name`. Mesh gives a predicate the variable itself, of which it reads that."""

    @property
    def name(self) -> str:
        return str(self)


def _vocabulary_of(name: str | None) -> seqio.Vocabulary | None:
    """The vocabulary of a registered Task or Mixture, if there is one of that name and it has its own."""
    if name is None or name not in registry.names():
        return None
    vocabulary = seqio.get_mixture_or_task(name).output_features["targets"].vocabulary
    return None if isinstance(vocabulary, ModelsOwnVocabulary) else vocabulary
