"""A model's own decoding settings: reading its `generation_config.json`, and laying a call's options over them."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from ipu_t5.checkpoints import peft_format, weights
from ipu_t5.checkpoints.manager import Checkpoint
from ipu_t5.core.errors import UserError
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.setting_names import advice, setting
from ipu_t5.decoding.options import CONSTRAINTS, DEFAULT_OPTIONS, SearchConfig
from ipu_t5.decoding.transformers_options import SHARED_OPTIONS, SHARED_SETTINGS, from_transformers, to_transformers

_FILE = weights.GENERATION_CONFIG_FILE
_SAMPLING = ("temperature", "keep_top_k", "top_p")
_BEAMS = ("beam_size", "alpha", "early_stopping", "as_transformers")
_LIBRARYS_MAX_LENGTH = 20  # Old releases of Transformers wrote their own default into every config.json.


@dataclasses.dataclass(frozen=True)
class DecodingDefaults:
    """How a model decodes, where a call doesn't say.

    Attributes:
        options: Those of `Decoding`'s that it sets.
        unsupported: Its settings that would change the text in Transformers, and that we lack, by their names there.
    """

    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    unsupported: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, source: Checkpoint, own_options: Mapping[str, Any]) -> DecodingDefaults:
        """Reads them where Transformers would. `own_options` are those that its file couldn't hold."""
        folder = source.folder
        if not (folder / _FILE).is_file() and weights.is_peft(folder):
            folder = peft_format.base_checkpoint(folder).folder
        config = weights.read_config(folder) if (folder / weights.CONFIG_FILE).is_file() else {}
        if (folder / _FILE).is_file():
            settings = read_json(folder / _FILE)
        else:
            settings = {key: x for key, x in config.items() if (key, x) != ("max_length", _LIBRARYS_MAX_LENGTH)}
        if not isinstance(settings, dict):
            raise UserError(f"{folder / _FILE} isn't a JSON object. Restore it, or remove it.")
        invalid = {} if _are_valid(settings) else _invalid(settings)  # Only a call that would use them is refused.
        options, unsupported = from_transformers({key: x for key, x in settings.items() if key not in invalid})
        unsupported.update(invalid)
        for name in ("decoder_start_token_id", "eos_token_id"):
            theirs, ours = settings.get(name), config.get(name)
            if None not in (theirs, ours) and theirs not in (ours, [ours]):
                unsupported[name] = theirs
        return cls({**options, **own_options}, unsupported)

    def without(self, *names: str) -> DecodingDefaults:
        """A copy that doesn't set these options."""
        return dataclasses.replace(self, options={key: x for key, x in self.options.items() if key not in names})

    def under(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The options that a call has `chosen`, with those of the model's that don't stand in their way."""
        if chosen.keys() >= DEFAULT_OPTIONS.keys():
            return dict(chosen)
        if self.unsupported:
            listed = ", ".join(f"{name}={value!r:.40}" for name, value in self.unsupported.items())
            remedy = advice(
                python="pass a decoding, such as ipu_t5.Decoding(), which stands for all of the model's settings",
                command_line="add --ignore_generation_config",
            )
            raise UserError(
                f"This model's {_FILE} has {listed}, which ipu_t5 can't follow, so its outputs wouldn't be those of "
                f"Transformers. Remove that, or {remedy}."
            )
        replaced: set[str] = set()
        if _is_above(chosen.get("beam_size"), 1) or chosen.get("temperature") == 0:
            replaced.update(_SAMPLING)
        if _is_above(chosen.get("temperature"), 0) or chosen.get("beam_size", self.options.get("beam_size", 1)) == 1:
            replaced.update(_BEAMS)
        if chosen.get("draft") == "input":
            replaced.update(_SAMPLING, _BEAMS)
        elif chosen.keys() & {"beam_size", "temperature"} and self.options.get("draft") == "input":
            replaced.add("draft")
        if any(chosen.get(name) is not None for name in CONSTRAINTS):
            replaced.update(CONSTRAINTS, ["min_length", "no_repeat_ngram_size"])  # They may forbid every valid output.
        if {**self.without(*replaced).options, **chosen}.get("json_schema") is None:
            replaced.add("extractive")
        return {**self.without(*replaced).options, **chosen}

    def write(self, folder: Path) -> dict[str, Any]:
        """Adds them to the folder's generation config. Returns the options that it can't hold, for `read`."""
        options = {name: _as_json(name, value) for name, value in self.options.items()}
        if settings := {**self.unsupported, **to_transformers(options)}:
            path = folder / _FILE
            write_json(path, {**settings, **(read_json(path) if path.is_file() else {})})
        own = {name: value for name, value in options.items() if name not in (*SHARED_OPTIONS, "as_transformers")}
        if "num_beams" in settings and not options.get("as_transformers"):
            own["as_transformers"] = False
        return own


def _are_valid(settings: Mapping[str, Any]) -> bool:
    try:
        SearchConfig(**from_transformers(settings)[0])
    except (TypeError, UserError):
        return False
    return True


def _invalid(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each setting that isn't valid beside the valid ones before it."""
    valid: dict[str, Any] = {}
    invalid: dict[str, Any] = {}
    for name in filter(settings.__contains__, SHARED_SETTINGS):
        (valid if _are_valid({**valid, name: settings[name]}) else invalid)[name] = settings[name]
    return invalid


def _is_above(value: object, limit: int) -> bool:
    return isinstance(value, (int, float, np.number)) and bool(value > limit)  # Any other value is refused later.


def _as_json(name: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value.item() if isinstance(value, np.generic) else value))
    except TypeError:
        raise UserError(f"{setting(name)} is code, which a model's folder can't hold. Leave it out here.") from None
