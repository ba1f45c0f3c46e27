"""The migration from format 1, which is made as a checkpoint's state is read. It changes no file.

Format 1 kept a run's template, and its settings in full, only in the `operative_config.gin` beside its checkpoints.
It held out rows by their numbers, and kept no record of them.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import json
import re
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ipu_t5.checkpoints.gin_parser import (
    OPERATIVE_CONFIG_FILE,
    OWN_OPERATIVE_CONFIG_FILE,
    Bindings,
    Macro,
    Reference,
    read_bindings,
)
from ipu_t5.core.errors import UserError
from ipu_t5.core.seeds import derive_seed, shuffled_indices

RELEASED_SPLITS = "released_splits"  # In a migrated state: what `released_held_out_rows` goes by.

_SAVED_AS_TEXT = ("optimizer", "objective", "learning_rate_schedule", "lora", "text_policy", "validation")
_NOT_SETTINGS = ("model_dir", "model_spec", "vocabulary")
# The keys that an export's files could have.
_CONFIG_KEYS = """architectures attribute_embeddings cut_cross_attention d_ff d_kv d_model decoder_start_token_id
    dropout_rate eos_token_id feed_forward_proj is_encoder_decoder layer_norm_epsilon model_type num_decoder_layers
    num_heads num_layers pad_token_id relative_attention_max_distance relative_attention_num_buckets
    scale_decoder_outputs tie_word_embeddings variant_of vocab_size"""
_ADAPTER_KEYS = """base_model_name_or_path bias inference_mode lora_alpha lora_dropout peft_type r target_modules
    task_type"""
_GENERATION_KEYS = """decoder_start_token_id do_sample eos_token_id length_penalty max_length num_beams pad_token_id
    temperature top_k top_p"""
_TOKENIZER_KEYS = """clean_up_tokenization_spaces eos_token extra_ids ipu_t5_custom_vocabulary legacy model_input_names
    model_max_length pad_token tokenizer_class unk_token"""
_TRAINER_FILES = """adapter_config.json adapter_model.safetensors added_tokens.json chat_template.jinja config.json
    generation_config.json ipu_config.json merges.txt model.safetensors preprocessor_config.json processor_config.json
    sentencepiece.bpe.model special_tokens_map.json spiece.model tokenizer.json tokenizer_config.json training_args.json
    vocab.json vocab.txt"""


def from_format_1(state: Mapping[str, Any], checkpoint: Path) -> dict[str, Any]:
    """The same state in format 2, with typed `settings`, and an `inference` config in place of that file."""
    described = state.get("settings", {})
    bindings = _operative_config(checkpoint.resolve().parent)
    # The state has the settings too, but as text. They serve for a checkpoint that was copied out of its run.
    settings = {name: _parse_repr(value) if name in _SAVED_AS_TEXT else value for name, value in described.items()}
    settings.pop("estimator", None)
    if re.fullmatch(r"<lambda>|\w+", str(settings.get("variable_filter") or "")):  # A pattern, or a function's name.
        settings["variable_filter"] = _unstorable(settings["variable_filter"])
    settings.update(_arguments("Model", "", bindings))
    # The operative config is of the run's latest call, and these are the checkpoint's own.
    settings.update({name: described[name] for name in ("sequence_length", "seed") if name in described})
    tasks = [bindings.get(f"{method}.mixture_or_task_name", None) for method in ("train", "finetune")]
    trained = [each for task in tasks if task for each in _trained_tasks(_to_json(task, bindings))]
    templates = [task.get("inputs") if task.get("@") == "add_task" else None for task in trained]
    position = state.get("data") or {}
    streams = [group["position"] for group in position["groups"]] if "groups" in position else [position]
    lengths = settings.get("sequence_length")
    return {
        **state,
        "format_version": 2,
        "settings": {name: value for name, value in settings.items() if name not in _NOT_SETTINGS},
        "inference": {"templates": list(dict.fromkeys(templates)), "sequence_length": lengths, "lengths": lengths},
        "buffers": ".",
        RELEASED_SPLITS: {
            "fingerprints": streams[0].get("fingerprints", {}),
            "sizes_and_seeds": [[task.get("validation_size"), task.get("seed", 0)] for task in trained],
        },
    }


def _operative_config(run: Path) -> Bindings:
    for path in (run / OWN_OPERATIVE_CONFIG_FILE, run / OPERATIVE_CONFIG_FILE):
        with contextlib.suppress(OSError, UserError):
            return _parsed(path, path.stat().st_mtime_ns, path.stat().st_ino)
    return Bindings()


@functools.lru_cache(maxsize=8)
def _parsed(path: Path, *version: int) -> Bindings:
    """A file's bindings. `version` only keys the cache."""
    return read_bindings(path)


def _arguments(name: str, scope: str, bindings: Bindings) -> dict[str, Any]:
    """The arguments that are bound for a configurable in a scope, as JSON."""
    own = (binding for binding in bindings if binding.argument and (binding.scope, binding.name) == (scope, name))
    return {binding.argument: _to_json(binding.value, bindings) for binding in own}


def _to_json(value: Any, bindings: Bindings) -> Any:
    """A gin value, as `RunSettings.to_json` writes it."""
    if isinstance(value, Reference) and value.is_called:
        return {"@": value.name, **_arguments(value.name, value.selector.rpartition("/")[0], bindings)}
    if isinstance(value, (Reference, Macro)):
        return _unstorable(value.name if isinstance(value, Reference) else "a Python object")
    if isinstance(value, (list, tuple)):
        return [_to_json(item, bindings) for item in value]
    if isinstance(value, dict) and not all(isinstance(key, str) and key != "@" for key in value):
        return {"@": "dict", "items": _to_json(list(value.items()), bindings)}
    return value


def _unstorable(name: Any) -> dict[str, Any]:
    """The mark for a setting that was Python code, and so couldn't be stored."""
    return {"@": None, "was": str(name)}


def _parse_repr(described: Any) -> Any:
    """A setting's JSON, from text such as "AdamW(eps=1e-08)" or a function's name."""
    if not isinstance(described, str):
        return list(map(_parse_repr, described)) if isinstance(described, list) else described
    try:
        call: Any = ast.parse(described, mode="eval").body
        return {"@": call.func.id, **{keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}}
    except (AttributeError, SyntaxError, ValueError):
        return _unstorable(described)


def _trained_tasks(task: Any) -> Iterator[dict[str, Any]]:
    """The calls that made a recorded Task, a Mixture or a (member, rate) pair. A member at rate 0 is only evaluated."""
    if isinstance(task, list):
        yield from _trained_tasks(task[0]) if task[1] else ()
    elif isinstance(task, dict) and task["@"] == "add_mixture":
        yield from (each for member in task["tasks"] for each in _trained_tasks(member))
    else:
        yield task if isinstance(task, dict) else {}


def released_held_out_rows(
    run: Path,
    states: Callable[[], Iterable[Mapping[str, Any]]],
    name: str,
    pairs: Sequence[Sequence[Any]],
    size: float | None,
    seed: int,
    for_attributes: bool,
) -> np.ndarray | None:
    """The positions of the `pairs` that a run of format 1 held out, or None if it wasn't trained on them.

    The rows are drawn by number again, and the others must have a fingerprint that one of its `states` has saved. If
    the file has changed since, only the texts that `eval` wrote can tell.
    """
    records = [state[RELEASED_SPLITS] for state in states() if RELEASED_SPLITS in state]
    fingerprints = {item for record in records for item in record["fingerprints"].items()}
    recorded = (tuple(each) for record in records for each in record["sizes_and_seeds"])
    for each_size, each_seed in dict.fromkeys([(size, seed), *recorded, (None, 0)]) if fingerprints else ():
        draw = _held_out_by_attribute if for_attributes else _held_out_by_number
        held_out = draw(pairs, each_size, each_seed)
        kept = np.delete(np.arange(len(pairs)), held_out).tolist()
        # Rows that were on disk had only a sample in their fingerprint.
        for stride in {1 if isinstance(pairs, list) else len(kept) + 1, max(1, len(kept) // 200)}:
            facts = [len(kept), *(tuple(pairs[position]) for position in kept[::stride])]
            if hashlib.sha256(repr(facts).encode()).hexdigest()[:16] in {value for _, value in fingerprints}:
                return held_out
    if not size or name not in dict(fingerprints):
        return None
    evaluated = run / "validation_eval" / f"{name}_{'targets' if for_attributes else 'inputs'}"
    lines = evaluated.read_text(encoding="utf-8").split("\n") if evaluated.is_file() else []
    places = {" ".join(line.split()): place for place, line in enumerate(lines)}
    texts = (" ".join(pair[for_attributes].split()) for pair in pairs)
    if found := sorted((places[text], position) for position, text in enumerate(texts) if text in places):
        return np.array([position for _, position in found])
    raise UserError(
        f"{run} held out rows of {name!r} by their numbers, and the rows have changed since, so there is no telling "
        "which they were. Train one step with the data as it was, after which the run knows them by content. "
        "Or give a validation file in place of validation_size."
    )


def _held_out_by_number(rows: Sequence[Any], size: float | None, seed: int) -> np.ndarray:
    count = 0 if size is None else size if isinstance(size, int) else max(1, round(size * len(rows)))
    return np.sort(shuffled_indices(np.arange(min(count, len(rows))), len(rows), derive_seed(seed, "validation")))


def _held_out_by_attribute(pairs: Sequence[Sequence[str]], size: float | None, seed: int) -> np.ndarray:
    """As `_held_out_by_number`, among each attribute's distinct texts, with every copy of those."""
    distinct: dict[str, list[str]] = {}
    for name, text in dict.fromkeys(map(tuple, pairs)):
        distinct.setdefault(name, []).append(text)
    held_out = {(name, own[row]) for name, own in distinct.items() for row in _held_out_by_number(own, size, seed)}
    return np.flatnonzero([tuple(pair) in held_out for pair in pairs])


def released_export_files(folder: Path) -> list[str]:
    """The files in `folder` that an export of format 1 may have written. It kept no list, so their contents decide.

    Transformers and PEFT add keys to each config that they save, and so does a user who sets something.
    """

    def has_only(name: str, keys: str) -> bool:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return set(json.loads((folder / name).read_bytes())) <= set(keys.split())
        return False

    if has_only("adapter_config.json", _ADAPTER_KEYS) and (folder / "base_fingerprint.json").is_file():
        model = ["adapter_config.json", "adapter_model.safetensors", "base_fingerprint.json"]
    elif has_only("config.json", _CONFIG_KEYS) and b'"scale_decoder_outputs"' in (folder / "config.json").read_bytes():
        model = ["config.json", "model.safetensors", "cae_t5.safetensors"]
    else:
        return []
    if has_only("generation_config.json", _GENERATION_KEYS):
        model.append("generation_config.json")
    if has_only("tokenizer_config.json", _TOKENIZER_KEYS):
        model += ["tokenizer_config.json", "spiece.model", "tokenizer.json"]
    return [*model, "attributes.json", "attribute_lexicon.safetensors"]


def released_trainer_files(folder: Path) -> list[str]:
    """The files in `folder` that the release's `IPUTrainer.save_model` may have written, unless it is a checkpoint."""
    with contextlib.suppress(OSError):
        is_saved_model = b'"ipu_config_name"' in (folder / "training_args.json").read_bytes()
        if is_saved_model and not folder.resolve().name.startswith("checkpoint-"):
            return _TRAINER_FILES.split()
    return []
