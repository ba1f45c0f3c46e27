"""`RewriterConfig`: what a model that rewrites needs besides its weights. Each checkpoint and export holds one."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, Sequence

from ipu_t5.attributes.lexicon import Lexicon
from ipu_t5.checkpoints.attachments import ATTRIBUTES_FILE, LEXICON_FILE, Attachments
from ipu_t5.core.errors import UserError, did_you_mean, first_line
from ipu_t5.core.logging import log
from ipu_t5.data.group_by_attribute import Attribute

FORMAT_VERSION = 1
INFILLING = "infilling"
REWRITING = "rewriting"
CYCLE = "cycle"


@dataclass(frozen=True)
class RewriterConfig:
    """A rewriting model's recipe, attributes and lexicon. The fields' names are the keys of its JSON file."""

    recipe: str  # INFILLING, REWRITING or CYCLE.
    attributes: Sequence[Attribute]
    codes: Sequence[str]  # The text that asks the model for each attribute.
    longest: int  # In tokens. Training saw few longer texts, so those are rewritten in pieces.
    data: Any  # Changes with the training text.
    lexicon: Lexicon | None = None
    counts_from_one: bool = False  # CAE-T5's feature is 1 or 2, for what its `|dst_attribute:` calls 0 and 1.

    @classmethod
    def read(cls, attachments: Attachments) -> RewriterConfig | None:
        """Reads it from a checkpoint's files. It is None for a model that wasn't trained to rewrite."""
        if ATTRIBUTES_FILE not in attachments:
            return None
        try:
            fields = json.loads(attachments[ATTRIBUTES_FILE])
            version = fields.pop("format_version")
            if version <= FORMAT_VERSION:
                lexicon = Lexicon.from_bytes(attachments[LEXICON_FILE]) if fields["recipe"] == INFILLING else None
                return cls(**fields, lexicon=lexicon)
        except Exception as error:  # safetensors has an error type of its own.
            raise UserError(
                f"The model's {ATTRIBUTES_FILE} or {LEXICON_FILE} is missing or damaged ({first_line(error)}). "
                "Copy both again from the run's checkpoint."
            ) from None
        raise UserError(f"The model's {ATTRIBUTES_FILE} has format {version}, from a later release. Upgrade ipu_t5.")

    def attachments(self) -> Attachments:
        """The config and any lexicon as files, for a checkpoint to hold."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        lexicon = fields.pop("lexicon")
        if not self.counts_from_one:
            del fields["counts_from_one"]
        text = json.dumps({"format_version": FORMAT_VERSION, **fields}, ensure_ascii=False, indent=2)
        files = {ATTRIBUTES_FILE: text.encode()}
        if lexicon:
            files[LEXICON_FILE] = lexicon.to_bytes()
        return files

    def index(self, attribute: object) -> int:
        """The attribute's place. Names are compared as text, since a command line or a table gives 1 as "1"."""
        names = [str(name) for name in self.attributes]
        if str(attribute) not in names:
            raise UserError(
                f"The model has no attribute {attribute!r:.80}. Use one of {list(self.attributes)}."
                + did_you_mean(str(attribute), names)
            )
        return names.index(str(attribute))


def attachments_for_export(attachments: Attachments) -> Attachments:
    """The attachments for an export: the same, unless their lexicon knows phrases that few training texts share.

    Such a lexicon is emptied, not pruned. It has only hashes, and a count can't tell many texts from many spellings
    of one, so nothing in it can be shown to be shared.
    """
    config = RewriterConfig.read(attachments)
    if config is None or config.lexicon is None or config.lexicon.is_shareable:
        return attachments
    log.warning(
        "This model's word counts could give its training text away, so the export leaves them out and rewrites with "
        "the network alone. To export safe counts, train the run for one more step first."
    )
    return {**attachments, LEXICON_FILE: Lexicon.empty(len(config.attributes)).to_bytes()}
