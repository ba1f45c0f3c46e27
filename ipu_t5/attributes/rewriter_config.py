"""What a model that rewrites needs besides its weights. It travels in each checkpoint and export."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, NamedTuple, Sequence

import numpy as np
from safetensors import numpy as safetensors

from ipu_t5.attributes.phrases import Phrases
from ipu_t5.attributes.shared_phrases import MIN_TEXTS
from ipu_t5.attributes.word_classifier import WordClassifier
from ipu_t5.checkpoints.attachments import ATTRIBUTES_FILE, LEXICON_FILE, Attachments
from ipu_t5.core.errors import UserError, did_you_mean, first_line
from ipu_t5.core.logging import log
from ipu_t5.data.grouping import Attribute

FORMAT_VERSION = 1
INFILLING, CYCLE = "infilling", "cycle"


class Lexicon(NamedTuple):
    """What the default recipe knows of each attribute's words."""

    classifier: WordClassifier
    phrases: Phrases
    min_texts: int = MIN_TEXTS  # So many distinct training texts have each word and phrase that it knows.

    @classmethod
    def fit(cls, texts: Sequence[Sequence[str]]) -> Lexicon:
        """`texts` has a list for each attribute."""
        return cls(WordClassifier.fit(texts), Phrases.count(texts))

    @classmethod
    def empty(cls, attributes: int) -> Lexicon:
        return cls(WordClassifier.empty(attributes), Phrases.count([[]] * attributes))

    @classmethod
    def from_bytes(cls, content: bytes) -> Lexicon:
        saved = safetensors.load(content)
        classifier = WordClassifier(saved["weights"], saved["biases"])
        phrases = Phrases(saved["keys"], saved["counts"], saved["totals"])
        return cls(classifier, phrases, int(saved["min_texts"].item()) if "min_texts" in saved else 1)

    def to_bytes(self) -> bytes:
        return safetensors.save(
            {**vars(self.classifier), **vars(self.phrases), "min_texts": np.array([self.min_texts])}
        )

    @property
    def is_shareable(self) -> bool:
        return self.min_texts >= MIN_TEXTS


@dataclass(frozen=True)
class RewriterConfig:
    recipe: str  # INFILLING or CYCLE.
    attributes: Sequence[Attribute]
    codes: Sequence[str]  # The text that asks the model for each attribute.
    longest: int  # In tokens. Training saw few longer texts, so those are rewritten in pieces.
    data: Any  # Changes with the training text.
    lexicon: Lexicon | None = None

    @classmethod
    def read(cls, attachments: Attachments) -> RewriterConfig | None:
        """None for a model that wasn't trained to rewrite."""
        if ATTRIBUTES_FILE not in attachments:
            return None
        try:
            fields = json.loads(attachments[ATTRIBUTES_FILE])
            version = fields.pop("format_version")
            if version <= FORMAT_VERSION:
                has_one = fields["recipe"] == INFILLING
                return cls(**fields, lexicon=Lexicon.from_bytes(attachments[LEXICON_FILE]) if has_one else None)
        except Exception as error:  # safetensors has an error type of its own.
            raise UserError(
                f"The model's {ATTRIBUTES_FILE} or {LEXICON_FILE} is missing or damaged ({first_line(error)}). "
                "Copy both again from the run's checkpoint."
            ) from None
        raise UserError(f"The model's {ATTRIBUTES_FILE} has format {version}, from a later release. Upgrade ipu_t5.")

    def attachments(self) -> Attachments:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        lexicon = fields.pop("lexicon")
        text = json.dumps({"format_version": FORMAT_VERSION, **fields}, ensure_ascii=False, indent=2)
        return {ATTRIBUTES_FILE: text.encode(), **({LEXICON_FILE: lexicon.to_bytes()} if lexicon else {})}

    def index(self, attribute: object) -> int:
        """A command line or a table gives 1 as "1", so names are compared as text."""
        names = [str(name) for name in self.attributes]
        if str(attribute) not in names:
            raise UserError(
                f"The model has no attribute {attribute!r:.80}. Use one of {list(self.attributes)}."
                + did_you_mean(str(attribute), names)
            )
        return names.index(str(attribute))


def shareable(attachments: Attachments) -> Attachments:
    """The attachments for an export: the same, unless their lexicon knows phrases that few training texts share.

    Such a lexicon is emptied, not pruned. It has only hashes, and a count can't tell many texts from many spellings
    of one, so nothing in it can be shown to be shared.
    """
    rewriter_config = RewriterConfig.read(attachments)
    if rewriter_config is None or rewriter_config.lexicon is None or rewriter_config.lexicon.is_shareable:
        return attachments
    log.warning(
        "This model's word counts could give its training text away, so the export leaves them out and rewrites with "
        "the network alone. To export safe counts, train the run for one more step first."
    )
    return {**attachments, LEXICON_FILE: Lexicon.empty(len(rewriter_config.attributes)).to_bytes()}
