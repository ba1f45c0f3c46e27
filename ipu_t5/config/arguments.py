"""A `Model`'s arguments, and the settings that they make together with a run's saved ones."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping

import gin

from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.checkpoints.manager import CheckpointManager
from ipu_t5.config.registry import SETTINGS_CLASSES, current_bindings, default_estimator, in_force
from ipu_t5.core.checks import UNSET, check_int, check_type
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchShape, Lengths
from ipu_t5.data.checks.audit import TextPolicy
from ipu_t5.decoding.options import Decoding, with_options
from ipu_t5.estimators.interface import Estimator
from ipu_t5.nn.lora import LoRA
from ipu_t5.optim.optimizers import Optimizer, as_optimizer
from ipu_t5.training.initial_state import default_optimizer
from ipu_t5.training.objective import Objective
from ipu_t5.training.run_settings import CLASS_KEY, RunSettings
from ipu_t5.training.validation import Validation

NAMES = tuple(field.name for field in dataclasses.fields(RunSettings))
_CLASSES = {kind.__name__: kind for kind in SETTINGS_CLASSES}


class _NotStored(Exception):
    """A saved setting that was code."""


class ModelArguments:
    """What the user gave, in Python or in gin. It wins over what the run saved, and that over the defaults."""

    def __init__(self, run: CheckpointManager, arguments: Mapping[str, Any]):
        self._run = run
        self.given = {name: arguments[name] for name in NAMES if arguments[name] is not UNSET}
        self.bindings = current_bindings()
        self._automatic_estimator = None if self.given.get("estimator") else default_estimator()
        self._default_optimizers: dict[Any, Optimizer] = {}
        self.settings({})  # Refuses bad ones now.

    @property
    def estimator(self) -> Estimator:
        """The one given, or else one for the devices that are present."""
        estimator: Any = self.given.get("estimator") or self._automatic_estimator
        return check_type("estimator", estimator, Estimator)

    def change(self, name: str, value: Any) -> None:
        self.settings({}, **{name: value})  # A bad value is refused, and changes nothing.
        self.given[name] = value
        if name == "estimator" and value is None:
            with in_force(self.bindings):
                self._automatic_estimator = default_estimator()

    def settings(self, saved: Mapping[str, Any], **changes: Any) -> RunSettings:
        """`saved` is all or part of a checkpoint's `RunSettings.to_json`."""
        given = {**self.given, **changes}
        with in_force(self.bindings):
            values = {name: self._restored(name, saved[name]) for name in NAMES if name in saved and name not in given}
            for name, kind in (("lora", LoRA), ("validation", Validation)):
                if values.get(name) is None and gin.get_bindings(kind):  # Binding one of its settings asks for it.
                    values[name] = kind()
            values.update(given)
            estimator = values["estimator"] = values.get("estimator") or self.estimator
            values["objective"] = values.get("objective") or Objective()
            values["text_policy"] = values.get("text_policy") or TextPolicy()
            optimizer = values.get("optimizer")
            values["optimizer"] = as_optimizer(
                self._default_optimizer(estimator, values.get("lora")) if optimizer is None else optimizer
            )
            return RunSettings(**values)

    def current(self, *names: str) -> RunSettings:
        """The settings, of which only these `names` are the run's, since it may have others that can't be had here."""
        saved = self._run.saved_settings()
        return self.settings({name: saved[name] for name in names if name in saved})

    def batch_shape(self) -> BatchShape:
        return self.current("batch_size", "sequence_length").rows(self.saved_lengths())

    def saved_lengths(self) -> Lengths:
        """The lengths that the run has found to hold its texts."""
        newest = next(reversed(self._run.checkpoints()), None)
        return InferenceConfig.of(newest).with_sequence_length(None).lengths

    def inference_config(self, saved: InferenceConfig) -> InferenceConfig:
        """A checkpoint's config, with the `sequence_length` that the user gave, if any."""
        return saved.with_sequence_length(self.current().sequence_length) if "sequence_length" in self.given else saved

    def sampling_seed(self, seed: int | None) -> int:
        """A call's own seed, or else the model's."""
        return self.current("seed").seed if seed is None else check_int("seed", seed, minimum=0)

    def decoding(self, decoding: Decoding | None, options: Mapping[str, Any]) -> Decoding:
        """A call's `options`, over its `decoding`, or without one, over what gin binds of `Decoding`."""
        given = {name: value for name, value in options.items() if value is not UNSET}
        with in_force(self.bindings):
            return with_options(decoding, {**gin.get_bindings(Decoding), **given} if decoding is None else given)

    def _default_optimizer(self, estimator: Estimator, lora: LoRA | None) -> Optimizer:
        """Kept, since an estimator may explain its choice each time that it is asked."""
        key = type(check_type("estimator", estimator, Estimator)), lora is None
        if key not in self._default_optimizers:
            self._default_optimizers[key] = default_optimizer(estimator, lora)
        return self._default_optimizers[key]

    def _restored(self, name: str, stored: Any) -> Any:
        try:
            value = _from_json(stored)
        except _NotStored as code:
            if name == "estimator":
                return None
            raise UserError(
                f"{self._run.path} was trained with {name}={code}, which is code that a checkpoint can't hold. "
                f"Pass {name} again, or {name}=None for the default."
            ) from None
        except (UserError, TypeError) as error:
            cause = str(error).partition("\n  In call to configurable")[0]
            raise UserError(
                f"The {name} that {self._run.path} was trained with can't be used. {cause} "
                f"Pass another {name}, or {name}=None for the default."
            ) from None
        return default_estimator(value) if name == "estimator" else value


def _from_json(stored: Any) -> Any:
    if isinstance(stored, list):
        return list(map(_from_json, stored))
    if not isinstance(stored, dict):
        return stored
    name = stored.get(CLASS_KEY, "")
    if name == "dict":
        return dict(_from_json(stored["items"]))
    if name == "":
        return {key: _from_json(value) for key, value in stored.items()}
    if name not in _CLASSES:
        raise _NotStored(name or stored["was"])
    bound = gin.get_bindings(_CLASSES[name], resolve_references=False)  # As in AdamW.eps = 1e-6. gin supplies these.
    return _CLASSES[name](**{key: _from_json(stored[key]) for key in stored.keys() - {CLASS_KEY, *bound}})
