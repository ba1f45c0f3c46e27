"""A `Model`'s arguments, and the settings that they make together with a run's saved ones."""

from __future__ import annotations

import dataclasses
from typing import Any, Mapping, cast

from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.checkpoints.manager import CheckpointManager
from ipu_t5.checkpoints.prune_lock import pause_pruning
from ipu_t5.config import unused_bindings
from ipu_t5.config.gin_files import gin_errors
from ipu_t5.config.gin_internals import current_bindings, evaluate, using_bindings
from ipu_t5.config.registry import bindings_of, default_estimator, settings_class
from ipu_t5.config.stages import EarlierStages
from ipu_t5.core.checks import UNSET, check_seed, check_type
from ipu_t5.core.errors import UserError
from ipu_t5.core.lengths import BatchShape, Lengths
from ipu_t5.core.logging import log
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.data.checks.text_policy import TextPolicy
from ipu_t5.decoding.options import DEFAULT_OPTIONS, Decoding, SearchConfig, chosen_options, given_options
from ipu_t5.estimators.interface import Estimator
from ipu_t5.nn.lora import LoRA
from ipu_t5.optim.optimizers import Optimizer, as_optimizer
from ipu_t5.training.initial_state import default_optimizer
from ipu_t5.training.objective import Objective
from ipu_t5.training.run_settings import CLASS_KEY, RunSettings
from ipu_t5.training.validation import Validation

NAMES = tuple(field.name for field in dataclasses.fields(RunSettings))
_MAY_NEED_MODELS_OPTIONS = ("keep_top_k", "top_p", "extractive")  # Its temperature, or its schema.


class _SettingWasCode(Exception):
    """Raised for a saved setting that was a function or a user's object, which a checkpoint can't hold."""


class ModelArguments:
    """The settings that the user gave a `Model`, in Python or in gin.

    They win over those that its run saved, and those over the defaults.
    """

    def __init__(self, run: CheckpointManager, arguments: Mapping[str, Any]):
        self._run = run
        self.given = {name: arguments[name] for name in NAMES if arguments[name] is not UNSET}
        self.bindings = current_bindings()
        self._automatic_estimator = None if self.given.get("estimator") else default_estimator()
        self._default_optimizers: dict[tuple[type, bool], Optimizer] = {}
        self._warned: set[str] = set()
        self.settings({})  # Checks them now.

    @property
    def estimator(self) -> Estimator:
        """The one given, or else one for the devices that are present."""
        estimator = self.given.get("estimator") or self._automatic_estimator
        return cast(Estimator, check_type("estimator", estimator, Estimator))

    def change(self, name: str, value: Any) -> None:
        """Gives one setting a new value."""
        self.settings({}, **{name: value})  # A bad value is refused, and changes nothing.
        self.given[name] = value
        if name == "estimator" and value is None:
            with using_bindings(self.bindings):
                self._automatic_estimator = default_estimator()

    def settings(self, saved: Mapping[str, Any], **changes: Any) -> RunSettings:
        """The settings in effect, over `saved`, which is all or part of a checkpoint's `RunSettings.to_json`."""
        given = {**self.given, **changes}
        with using_bindings(self.bindings):
            values = {name: self._restored(name, saved[name]) for name in NAMES if name in saved and name not in given}
            for name, cls in (("lora", LoRA), ("validation", Validation)):
                if values.get(name) is None and bindings_of(cls.__name__):  # Binding a field turns it on.
                    values[name] = cls()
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
        """The settings, with only these `names` read from the run, since its others may be unusable here."""
        saved = self._run.saved_settings()
        return self.settings({name: saved[name] for name in names if name in saved})

    def unused_bindings(self, method: str) -> list[unused_bindings.UnusedBinding]:
        """The bindings of `parse_gin` that can have no effect on this model, as far as a call of `method` shows."""
        trains = method in ("train", "finetune")
        with using_bindings(self.bindings):
            return unused_bindings.find((lambda name: getattr(self.current(name), name)) if trains else None)

    def check_bindings(self, method: str) -> None:
        """Warns of unused bindings, and refuses to train a run's later stage without those before it."""
        for unused in self.unused_bindings(method):
            self._warn_once(unused.message)
        with using_bindings(self.bindings):
            earlier = EarlierStages(**bindings_of("EarlierStages"))
        if method in ("train", "finetune") and earlier.to_make(self._run):
            command = "The command at the file's top makes them all, if it is given no other settings."
            raise earlier.refusal(f"{self._run.path} lacks the earlier ones. {command}")

    def batch_shape(self) -> BatchShape:
        """The rows and lengths of a training step."""
        return self.current("batch_size", "sequence_length").rows(self.saved_lengths())

    def saved_lengths(self) -> Lengths:
        """The lengths that the run has found to hold its texts."""
        with pause_pruning(self._run.path):
            newest = next(reversed(self._run.checkpoints()), None)
            return InferenceConfig.of(newest).with_sequence_length(None).lengths

    def inference_config(self, saved: InferenceConfig) -> InferenceConfig:
        """A checkpoint's config, with the `sequence_length` that the user gave, if any."""
        return saved.with_sequence_length(self.current().sequence_length) if "sequence_length" in self.given else saved

    def sampling_seed(self, seed: int | None) -> int:
        """A call's own seed, or else the model's."""
        return self.current("seed").seed if seed is None else check_seed(seed)

    def decoding_options(self, decoding: Decoding | None, options: Mapping[str, Any]) -> dict[str, Any]:
        """A call's `options`, over its `decoding`, or without one, over what gin binds of `Decoding`."""
        given = given_options(options)
        with using_bindings(self.bindings), gin_errors("the decoding options"):
            bound = bindings_of("Decoding") if decoding is None else {}
            values = {name: evaluate(value) for name, value in bound.items() if name not in given}
        chosen = chosen_options(decoding, {**values, **given})
        # What is wrong for every model is refused before one is looked for.
        SearchConfig.of({name: value for name, value in chosen.items() if name not in _MAY_NEED_MODELS_OPTIONS})
        return chosen

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    def _default_optimizer(self, estimator: Estimator, lora: LoRA | None) -> Optimizer:
        """The optimizer for `optimizer=None`. It is cached, since an estimator may log its choice each time."""
        key = type(check_type("estimator", estimator, Estimator)), lora is None
        if key not in self._default_optimizers:
            self._default_optimizers[key] = default_optimizer(estimator, lora)
        return self._default_optimizers[key]

    def _restored(self, name: str, stored: Any) -> Any:
        """A saved setting, as an object again."""
        try:
            value = _from_json(stored)
        except _SettingWasCode as code:
            if name == "estimator":
                return None
            remedy = advice(
                python=f"Pass {name} again, or {name}=None for the default.",
                command_line=f"Give {setting(name)} another value, or go on from Python.",
            )
            raise UserError(
                f"{self._run.path} was trained with {name}={code}, which is code that a checkpoint can't hold. {remedy}"
            ) from None
        except (UserError, TypeError) as error:
            if isinstance(stored, dict) and bindings_of(stored.get(CLASS_KEY, "")):
                raise  # The user's binding is at fault, not the run.
            raise UserError(
                f"The {name} that {self._run.path} was trained with can't be used. {error} "
                f"Give another {setting(name)}, or None for the default."
            ) from None
        return default_estimator(value) if name == "estimator" else value


def _from_json(stored: Any) -> Any:
    """The inverse of `run_settings.to_json`."""
    if isinstance(stored, list):
        return list(map(_from_json, stored))
    if not isinstance(stored, dict):
        return stored
    name = stored.get(CLASS_KEY, "")
    if name == "dict":
        return dict(_from_json(stored["items"]))
    if name == "":
        return {key: _from_json(value) for key, value in stored.items()}
    cls = None if name is None else settings_class(name)
    if cls is None:
        raise _SettingWasCode(name or stored["was"])
    bound = set(bindings_of(name))  # As in AdamW.eps = 1e-6. gin supplies these.
    if "decoding" in bound:  # It stands for all the options that were saved.
        bound.update(DEFAULT_OPTIONS)
    return cls(**{key: _from_json(stored[key]) for key in stored.keys() - {CLASS_KEY, *bound}})
