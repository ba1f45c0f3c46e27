"""Exporting a model as a folder for Transformers or PEFT, without the state that only training needs."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from ipu_t5.checkpoints import lora_adapters, peft_format, tokenizer_files, weights
from ipu_t5.checkpoints.attachments import OWN_FILES, OWN_FILES_KEY, Attachments, write_attachments
from ipu_t5.checkpoints.decoding_defaults import DecodingDefaults
from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.checkpoints.llama_cpp_files import write_llama_cpp_files
from ipu_t5.checkpoints.manager import STATE_FILE
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager
from ipu_t5.checkpoints.model_folder import staged_model
from ipu_t5.core.checks import check_writable_folder
from ipu_t5.core.errors import UserError
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.lengths import MAX_LENGTH
from ipu_t5.core.setting_names import setting
from ipu_t5.decoding.options import SearchConfig, changed_options
from ipu_t5.models.t5 import T5
from ipu_t5.tokenizers.vocabulary import Vocabulary


def export_model(
    folder: Path,
    network: T5,
    vocabulary: Vocabulary,
    config: InferenceConfig,
    decoding: SearchConfig,
    attachments: Attachments,
    base: str | None,
    overwrite: bool,
) -> None:
    """Writes an export into `folder`. It replaces an earlier export's files, or with `overwrite` any model's.

    Given the `base` for PEFT to load, it writes only the network's adapters. Otherwise they are merged.
    """
    check_writable_folder(folder)
    lora_adapters.check_not_base_folder(folder, network)
    is_trainers = folder.resolve().name.startswith("checkpoint-") and (folder / "trainer_state.json").exists()
    if is_trainers or (folder / STATE_FILE).exists() or MeshAwareManager(folder).checkpoints():
        raise UserError(f"{folder} is a run or a checkpoint, and an export would disturb it. Use a folder of its own.")
    remedy = f"Use another {setting('export_dir')}, or {setting('overwrite', True)}."
    with staged_model(folder, overwrite, remedy) as staging:
        if base:
            peft_format.write_peft_adapter(staging, network, base, decoding.max_length)
        else:
            weights.write_network(staging, network, decoding.max_length)
        tokenizer_files.write_vocabulary(staging, vocabulary)
        if not base:
            write_llama_cpp_files(staging, vocabulary)
        tokenizer_files.remove_training_details(staging)
        tokenizer_files.set_max_length(staging, config.lengths.inputs if config.sequence_length else MAX_LENGTH)
        write_attachments(staging, attachments)
        defaults = DecodingDefaults(changed_options(decoding), config.decoding.unsupported)
        dataclasses.replace(config, decoding=defaults).write(staging)
        if not base:
            own = {OWN_FILES_KEY: [name for name in OWN_FILES if (staging / name).exists()]}
            write_json(staging / weights.CONFIG_FILE, {**read_json(staging / weights.CONFIG_FILE), **own})
