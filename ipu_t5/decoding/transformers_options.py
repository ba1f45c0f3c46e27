"""Translating between `Decoding`'s options and the settings of Transformers' `GenerationConfig`."""

from __future__ import annotations

from typing import Any, Mapping

from ipu_t5.core.lengths import MAX_GIVEN_LENGTH
from ipu_t5.decoding.options import DEFAULT_OPTIONS

_SAME_IN_BOTH = ("min_length", "no_repeat_ngram_size", "repetition_penalty", "early_stopping")
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
# Settings that change the text, and that we lack. Each does nothing at its value here, nor when it is None or empty.
_MISSING = {
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha", "renormalize_logits", "token_healing"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids", "force_words_ids")),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("exponential_decay_length_penalty", "constraints", "dola_layers", "watermarking_config")),
    "max_time": None,
}
_MISSING_FOR_SAMPLING = {"typical_p": 1, "min_p": 0, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}

# The options that `to_transformers` can express, and the settings that `from_transformers` reads them from.
SHARED_OPTIONS = ("beam_size", "temperature", "keep_top_k", "top_p", "alpha", "max_length", *_SAME_IN_BOTH)
SHARED_SETTINGS = (
    *("max_length", "max_new_tokens", "min_new_tokens", "num_beams", "length_penalty", "do_sample"),
    *_SAMPLING_DEFAULTS,
    *_SAME_IN_BOTH,
)


def from_transformers(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options that decode as `generate` would, less any at our defaults, and the settings that we lack."""
    given = {name: value for name, value in settings.items() if value not in (None, [], {})}
    missing = {**_MISSING, **(_MISSING_FOR_SAMPLING if given.get("do_sample") else {})}
    unsupported = {name: given[name] for name, idle in missing.items() if given.get(name, idle) != idle}
    options = {name: given[name] for name in _SAME_IN_BOTH if name in given}
    # Their lengths count the start token, and ours EOS. The two cancel out in a minimum.
    if "max_new_tokens" in given or "max_length" in given:
        options["max_length"] = min(given.get("max_new_tokens") or given["max_length"] - 1, MAX_GIVEN_LENGTH)
    if given.get("min_new_tokens"):
        options["min_length"] = given["min_new_tokens"] + 1
    beam_size, alpha = given.get("num_beams", 1), given.get("length_penalty", 1.0)
    if alpha < 0:
        unsupported["length_penalty"] = alpha
    elif beam_size != 1 or alpha != 1 or given.get("early_stopping"):
        options.update(beam_size=beam_size, alpha=alpha, as_transformers=True)
    if given.get("early_stopping") == "never":
        unsupported["early_stopping"] = options.pop("early_stopping")
    if given.get("do_sample"):
        sampling = {name: given.get(name, default) for name, default in _SAMPLING_DEFAULTS.items()}
        if beam_size == 1:
            top_k = sampling["top_k"] or -1
            options.update(temperature=sampling["temperature"], keep_top_k=top_k, top_p=sampling["top_p"])
        else:
            unsupported.update(do_sample=True, **{name: given[name] for name in sampling if name in given})
    return {name: value for name, value in options.items() if value != DEFAULT_OPTIONS[name]}, unsupported


def to_transformers(options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings for these options, but for `max_length`. `generate` warns of any that its mode doesn't use."""
    values = {**DEFAULT_OPTIONS, **options}
    settings = {name: values[name] for name in _SAME_IN_BOTH if values[name] != DEFAULT_OPTIONS[name]}
    if values["beam_size"] > 1:
        settings.update(num_beams=values["beam_size"], length_penalty=float(values["alpha"]))
    else:
        settings.pop("early_stopping", None)
    if values["temperature"]:
        top_k = max(values["keep_top_k"], 0)  # Left out, it would be 50.
        settings.update(do_sample=True, temperature=float(values["temperature"]), top_k=top_k)
        settings["top_p"] = float(values["top_p"])
    if "repetition_penalty" in settings:
        settings["repetition_penalty"] = float(settings["repetition_penalty"])  # They refuse an int.
    return settings
