"""Exporting a model as a folder for Transformers or PEFT, without the state that only training needs."""

from __future__ import annotations

import hashlib
from pathlib import Path

from ipu_t5.checkpoints import lora_adapters, peft_format, tokenizer_files, weights
from ipu_t5.checkpoints.attachments import ATTACHMENT_FILES, OWN_FILES, OWN_FILES_KEY, Attachments, write_attachments
from ipu_t5.checkpoints.inference_config import InferenceConfig
from ipu_t5.checkpoints.manager import STATE_FILE
from ipu_t5.checkpoints.mesh.checkpoint import MeshAwareManager
from ipu_t5.core.atomic_files import staged_files
from ipu_t5.core.checks import check_writable_folder
from ipu_t5.core.errors import UserError
from ipu_t5.core.json_files import read_json, write_json
from ipu_t5.core.lengths import MAX_LENGTH
from ipu_t5.core.logging import log
from ipu_t5.decoding.options import SearchConfig
from ipu_t5.models.t5 import T5
from ipu_t5.tokenizers.vocabulary import Vocabulary

CARD_FILE = "README.md"
SPARE_CARD_FILE = "README.generated.md"
# An earlier export may have had another kind of vocabulary or network, whose files would still be loaded.
_MODEL_FILES = (
    *ATTACHMENT_FILES,
    *tokenizer_files.PIECE_FILES,
    *weights.WEIGHT_FILES,
    weights.CONFIG_FILE,
    *peft_format.FILES,
)
_SIGNATURE = b"\n<!-- Written by ipu_t5, which replaces this file only if it hasn't been edited: "


def export_model(
    folder: Path,
    network: T5,
    vocabulary: Vocabulary,
    config: InferenceConfig,
    decoding: SearchConfig,
    attachments: Attachments,
    base: str | None,
) -> None:
    """Writes an export into `folder`. It replaces an earlier export's files, and leaves any others alone.

    Given the `base` for PEFT to load, it writes only the network's adapters. Otherwise they are merged.
    """
    check_writable_folder(folder)
    lora_adapters.check_not_base_folder(folder, network)
    if (folder / STATE_FILE).exists() or MeshAwareManager(folder).latest():
        raise UserError(f"{folder} is a run or a checkpoint, and an export would disturb it. Use a folder of its own.")
    with staged_files(folder, obsolete=_MODEL_FILES) as staging:
        if base:
            peft_format.write_peft_adapter(staging, network, base, decoding.max_length)
        else:
            weights.write_network(staging, network, decoding.max_length)
        _write_decoding_defaults(staging, decoding)
        tokenizer_files.write_vocabulary(staging, vocabulary)
        tokenizer_files.remove_training_details(staging)
        tokenizer_files.add_fast_tokenizer(staging)
        tokenizer_files.set_max_length(staging, config.lengths.inputs if config.sequence_length else MAX_LENGTH)
        write_attachments(staging, attachments)
        config.write(staging)
        if not base:
            own = {OWN_FILES_KEY: [name for name in OWN_FILES if (staging / name).exists()]}
            write_json(staging / weights.CONFIG_FILE, {**read_json(staging / weights.CONFIG_FILE), **own})


def _write_decoding_defaults(folder: Path, decoding: SearchConfig) -> None:
    """Sets the defaults of Transformers' `generate`, which refuses or warns of options that its mode doesn't use."""
    config = read_json(folder / weights.GENERATION_CONFIG_FILE)
    if decoding.beam_size > 1:
        config.update(num_beams=int(decoding.beam_size), length_penalty=float(decoding.alpha))
    if decoding.temperature:
        top_k = max(int(decoding.keep_top_k), 0)  # Left out, it would be 50.
        config.update(do_sample=True, temperature=float(decoding.temperature), top_k=top_k, top_p=float(decoding.top_p))
    write_json(folder / weights.GENERATION_CONFIG_FILE, config)


def write_card(folder: Path, card: str) -> None:
    """Writes the model card. If the last one has been edited, it is kept, and the new one goes beside it."""
    path = folder / CARD_FILE
    if path.exists() and not (path.is_file() and _is_unedited(path.read_bytes())):
        log.warning(f"Keeping {path}, which has been edited. The new model card is {SPARE_CARD_FILE}, beside it.")
        path = folder / SPARE_CARD_FILE
    path.write_bytes(_signed(card.encode(errors="replace")))


def _signed(card: bytes) -> bytes:
    """The card with a closing comment that holds its hash, by which an edit shows."""
    return card + _SIGNATURE + hashlib.sha256(card).hexdigest()[:12].encode() + b" -->\n"


def _is_unedited(content: bytes) -> bool:
    return content == _signed(content.rpartition(_SIGNATURE)[0])
