"""A model as a folder for Transformers, without the state that only training needs."""

from __future__ import annotations

import tempfile
from pathlib import Path

from ipu_t5.checkpoints import tokenizers, weights
from ipu_t5.checkpoints.attachments import Attachments, remove_attachments, write_attachments
from ipu_t5.checkpoints.mesh.checkpoint import RunWithMesh
from ipu_t5.checkpoints.run import STATE_FILE
from ipu_t5.errors import UserError
from ipu_t5.network.t5 import T5
from ipu_t5.settings import writable_folder
from ipu_t5.vocabulary import Vocabulary


def export_model(folder: Path, network: T5, vocabulary: Vocabulary, max_length: int, attachments: Attachments) -> None:
    """Replaces an earlier export's files, and leaves any others in the folder alone."""
    writable_folder(folder)
    if (folder / STATE_FILE).exists() or RunWithMesh(folder).latest():
        raise UserError(f"{folder} is a run or a checkpoint, and an export would disturb it. Use a folder of its own.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".incomplete-") as name:
        staging = Path(name)
        staging.chmod(folder.stat().st_mode)
        weights.write_network(staging, network, max_length)
        tokenizers.write_vocabulary(staging, vocabulary)
        tokenizers.add_fast_tokenizer(staging)
        write_attachments(staging, attachments)
        remove_attachments(folder)
        for stale in tokenizers.PIECE_FILES:  # An earlier export may have had another kind of vocabulary.
            (folder / stale).unlink(missing_ok=True)
        for path in list(staging.iterdir()):
            path.replace(folder / path.name)
