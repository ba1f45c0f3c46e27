"""`ipu_config.json`, as each release of optimum-graphcore wrote it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping, Sequence

from ipu_t5.core import hub
from ipu_t5.core.checks import PathLike, check_writable_folder, local_path
from ipu_t5.core.errors import NotFoundError, UserError, did_you_mean
from ipu_t5.core.logging import log

FILE_NAME = "ipu_config.json"
_RETIRED = (
    "sharded_execution_for_inference",
    "enable_half_first_order_momentum",
    "use_popdist",
    "decompose_grad_sum",
    "profile_dir",
)
# An IPUConfig was a Transformers config, so its file may hold any field of one. Transformers 5 has dropped these.
_TRANSFORMERS_4_FIELDS = """
    add_cross_attention bad_words_ids begin_suppress_tokens bos_token_id cross_attention_hidden_size
    decoder_start_token_id diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size eos_token_id
    exponential_decay_length_penalty finetuning_task forced_bos_token_id forced_eos_token_id is_decoder length_penalty
    max_length min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_scores
    pad_token_id prefix pruned_heads remove_invalid_values repetition_penalty return_dict_in_generate sep_token_id
    suppress_tokens task_specific_params temperature tf_legacy_loss tie_encoder_decoder tie_word_embeddings
    tokenizer_class top_k top_p torch_dtype torchscript typical_p use_bfloat16
"""


def read_file(name_or_path: PathLike) -> dict[str, Any]:
    """The contents of an `ipu_config.json`, given the file itself, its folder or a hub repository."""
    path = _locate(name_or_path)
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} isn't valid JSON ({error}). Correct it, or use another file.") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object of IPUConfig's fields. Correct it, or use another file.")
    return values


def write_file(folder: PathLike, values: Mapping[str, Any]) -> None:
    """Writes `values` as the folder's `ipu_config.json`."""
    path = check_writable_folder(folder) / FILE_NAME
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def current_fields(values: Mapping[str, Any], fields: Sequence[str], pod_type: str | None) -> dict[str, Any]:
    """Those of a file's `values` that are among `fields`, in today's forms. An unknown one is refused."""
    result = {}
    for key, value in values.items():
        if key in _RETIRED:
            log.warning(f"Ignoring {key}, which optimum-graphcore has retired.")
        elif key not in fields:
            _check_is_bookkeeping(key, fields)
        elif isinstance(value, Mapping) and not key.endswith("parallelize_kwargs"):
            result[key] = _for_pod(key, value, pod_type)
        else:
            result[key] = None if key.endswith("serialization_factor") and value == 0 else value
    return result


def _locate(name_or_path: PathLike) -> Path:
    path = local_path(name_or_path)
    file = path / FILE_NAME if path.is_dir() else path
    if file.is_file():
        return file
    if path.exists() or not hub.is_hub_name(name_or_path):
        raise NotFoundError(f"There is no {file}. Give an {FILE_NAME}, its folder, or a hub name such as owner/name.")
    name = str(name_or_path)
    try:
        return hub.fetch(name, [FILE_NAME])
    except NotFoundError as error:
        raise NotFoundError(f"{name} isn't a local path, and {error}. Check the name, or download the file.") from None


def _for_pod(key: str, by_pod: Mapping[str, Any], pod_type: str | None) -> Any:
    for choice in (pod_type, "default") if pod_type else ("default", "pod4"):
        if choice in by_pod:
            return by_pod[choice]
    raise UserError(f"This config gives {key} for {', '.join(by_pod)} only. Pass one of those as pod_type.")


def _check_is_bookkeeping(key: str, fields: Sequence[str]) -> None:
    """Refuses a key that isn't a field, unless Transformers or optimum wrote it for themselves."""
    if key.startswith("_") or key in ("optimum_version", "transformers_version", *_TRANSFORMERS_4_FIELDS.split()):
        return
    import transformers  # Slow to load, and rarely needed.

    if key not in transformers.PretrainedConfig().to_dict():
        raise UserError(f"IPUConfig has no field {key!r}.{did_you_mean(key, fields) or ' Remove it.'}")
