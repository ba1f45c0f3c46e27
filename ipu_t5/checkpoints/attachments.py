"""Small files that a model needs beside its weights, and that follow it into every checkpoint and export."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

Attachments = Mapping[str, bytes]  # By file name.

ATTRIBUTES_FILE = "attributes.json"
LEXICON_FILE = "attribute_lexicon.safetensors"
INFERENCE_FILE = "inference_config.json"
ATTACHMENT_FILES = (ATTRIBUTES_FILE, LEXICON_FILE)
OWN_FILES = (*ATTACHMENT_FILES, INFERENCE_FILE)  # Those in a model's folder that Transformers doesn't know.
OWN_FILES_KEY = "ipu_t5_files"  # In an export's config.json: those that it has, so that the hub is asked for no others.


def read_attachments(folder: Path) -> Attachments:
    """The contents of those `ATTACHMENT_FILES` that `folder` has."""
    return {name: (folder / name).read_bytes() for name in ATTACHMENT_FILES if (folder / name).is_file()}


def write_attachments(folder: Path, attachments: Attachments) -> None:
    for name, content in attachments.items():
        (folder / name).write_bytes(content)
