"""The judges: models that classify rewrites, and measure their fluency and meaning, for `eval`.

None of them has any part in training or in ranking.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, Protocol, Sequence

import numpy as np
import torch

from ipu_t5.attributes.corpus import even_sample
from ipu_t5.core.checks import PathLike
from ipu_t5.core.errors import NotFoundError, UserError, first_line
from ipu_t5.core.logging import no_transformers_bars, progress_bar
from ipu_t5.data.group_by_attribute import Attribute

if TYPE_CHECKING:
    from transformers import BatchEncoding
    from transformers.utils import ModelOutput

_BATCH_SIZE = 16
_MAX_TOKENS = 512
_MAX_TEXTS = 20_000  # Of each attribute, for the quick classifier.
_HELD_OUT_ONE_IN = 10


@dataclass(frozen=True)
class Judges:
    """The models that judge an attribute Task's rewrites in `eval`. Each is a hub name or a Transformers folder.

    Args:
        classifier: A sequence classifier, for accuracy. None fits a quick one on the Task's training split.
        labels: {attribute: the classifier's label}, where their names differ.
        language_model: A causal one, for perplexity. None leaves that out.
        similarity: A sentence encoder whose tokens are averaged, such as MiniLM. None leaves that out.
    """

    classifier: PathLike | None = None
    labels: Mapping[Attribute, str] | None = None
    language_model: PathLike | None = None
    similarity: PathLike | None = None

    def __post_init__(self) -> None:
        if self.labels is not None and (self.classifier is None or not isinstance(self.labels, Mapping)):
            raise UserError("labels is a dict from attributes to a classifier's labels. Give both, or leave it out.")

    def names(self) -> dict[str, str]:
        """The judges' names, by role. A folder goes by its last part, since the record may be shared."""
        given = {role: getattr(self, role) for role in ("classifier", "language_model", "similarity")}
        named = {role: Path(name).name if Path(name).exists() else str(name) for role, name in given.items() if name}
        return {"classifier": "quick", **named}


class Classifier(Protocol):
    """A judge of which attribute a text has."""

    held_out_accuracy: float | None

    def attributes(self, texts: Sequence[str]) -> list[str]:
        """Each text's attribute, as text, since 1 and "1" are one attribute."""


class CharNgramClassifier:
    """A linear classifier on character n-grams, so that it doesn't share the features that rewrites are ranked by."""

    def __init__(self, texts: Mapping[Attribute, Sequence[str]]):
        from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
        from sklearn.pipeline import make_pipeline
        from sklearn.svm import LinearSVC

        kept: list[tuple[str, str]] = []
        held_out: list[tuple[str, str]] = []
        for name, group in texts.items():
            # A repeated line on both sides would flatter it.
            for place, text in enumerate(even_sample(list(dict.fromkeys(group)), _MAX_TEXTS)):
                (held_out if place % _HELD_OUT_ONE_IN == 1 else kept).append((text, str(name)))
        ngrams = HashingVectorizer(analyzer="char", ngram_range=(3, 5), alternate_sign=False, norm=None)
        classifier = LinearSVC(C=0.5, class_weight="balanced", dual=True, random_state=0)
        self._pipeline = make_pipeline(ngrams, TfidfTransformer(sublinear_tf=True), classifier).fit(*zip(*kept))
        self.held_out_accuracy = self._balanced_accuracy(held_out) if held_out else None

    def attributes(self, texts: Sequence[str]) -> list[str]:
        return [str(name) for name in self._pipeline.predict(texts)]

    def _balanced_accuracy(self, rows: Sequence[tuple[str, str]]) -> float:
        """The mean of the attributes' accuracies. With plain accuracy, always answering the commonest could do well."""
        texts, names = zip(*rows)
        predicted = np.array(self.attributes(texts))
        expected = np.array(names)
        return 100 * float(np.mean([(predicted[expected == name] == name).mean() for name in sorted(set(names))]))


class HubClassifier:
    """A Transformers sequence classifier, with its labels matched to the attributes."""

    held_out_accuracy: float | None = None

    def __init__(
        self, name: PathLike, attributes: Sequence[Attribute], labels: Mapping[Attribute, str] | None, device: str
    ):
        self._judge = _Judge(name, "AutoModelForSequenceClassification", "classifier", device)
        indices = {str(label).casefold(): int(index) for index, label in self._judge.model.config.id2label.items()}
        given = {str(attribute): label for attribute, label in (labels or {}).items()}
        self._attributes: dict[int, str] = {}
        # Other numbers, such as stars from 1, would be matched with the wrong labels.
        are_indices = set(map(str, attributes)) == set(map(str, indices.values()))
        for attribute in map(str, attributes):
            label = str(given.get(attribute, attribute)).casefold()
            is_index = label.isdecimal() and (are_indices or attribute in given)
            index = indices.get(label, int(label) if is_index else -1)
            if index not in indices.values() or index in self._attributes:
                raise UserError(
                    f"The classifier {name} has the labels {list(self._judge.model.config.id2label.values())!s:.300}, "
                    f"and none for {attribute!r} alone. Match them up with Judges(labels={{attribute: label}})."
                )
            self._attributes[index] = attribute

    def attributes(self, texts: Sequence[str]) -> list[str]:
        indices = self._judge.run(texts, lambda _, output: output["logits"].argmax(-1))
        return [self._attributes.get(int(index), "") for index in indices]


class LanguageModel:
    """A causal language model, which judges fluency."""

    def __init__(self, name: PathLike, device: str):
        self._judge = _Judge(name, "AutoModelForCausalLM", "language_model", device)

    def perplexities(self, texts: Sequence[str]) -> np.ndarray:
        """Each text's perplexity. It is read after a start token, so that its first word counts. A blank's is inf."""

        def perplexity(batch: BatchEncoding, output: ModelOutput) -> torch.Tensor:
            tokens = batch["input_ids"][:, 1:]  # [texts, length]
            is_real = batch["attention_mask"][:, 1:]  # [texts, length]
            logits = output["logits"][:, :-1].float()
            losses = logits.logsumexp(-1) - logits.gather(-1, tokens[..., None])[..., 0]
            return ((losses * is_real).sum(1) / is_real.sum(1)).exp().nan_to_num(np.inf, np.inf)

        tokenizer = self._judge.tokenizer
        start = tokenizer.bos_token or tokenizer.eos_token
        return self._judge.run([start + text for text in texts], perplexity, add_special_tokens=False)


class SentenceEncoder:
    """A sentence encoder, which judges whether the meaning is kept."""

    def __init__(self, name: PathLike, device: str):
        self._judge = _Judge(name, "AutoModel", "similarity", device)

    def similarities(self, first: Sequence[str], second: Sequence[str]) -> np.ndarray:
        """The cosine similarity of each pair's mean-pooled embeddings."""

        def embedding(batch: BatchEncoding, output: ModelOutput) -> torch.Tensor:
            return torch.nn.functional.normalize((output[0] * batch["attention_mask"][..., None]).sum(1).float())

        return np.einsum("ij,ij->i", self._judge.run(first, embedding), self._judge.run(second, embedding))


class _Judge:
    """A Transformers model and its tokenizer. `kind` names the Auto class that loads it."""

    def __init__(self, name: PathLike, kind: str, role: str, device: str):
        import transformers

        # Transformers 4 would use torch's default dtype. Later versions use the checkpoint's own.
        dtype = {"torch_dtype": torch.float32} if transformers.__version__.startswith("4.") else {}
        try:
            with _without_transformers_output():
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
                model, report = getattr(transformers, kind).from_pretrained(
                    name, trust_remote_code=False, output_loading_info=True, **dtype
                )
        except (OSError, ValueError) as error:
            raise NotFoundError(
                f"Can't load {name} as the judges' {role} ({first_line(error):.200}). Give a hub name or a folder."
            ) from None
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
            raise UserError(f"{name} isn't a trained {role}: it has no {missing[0]}. Name one that is.")
        self.model = model.eval().to(device)
        self._role = role
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"

    def run(
        self, texts: Sequence[str], read: Callable[[BatchEncoding, ModelOutput], torch.Tensor], **options: Any
    ) -> np.ndarray:
        """`read(batch, output)` for each text, in batches of similar length."""
        order = np.argsort([len(text) for text in texts])
        parts = []
        max_length = min(self.tokenizer.model_max_length, _MAX_TOKENS)
        options.update(padding=True, truncation=True, max_length=max_length, return_tensors="pt")
        for start in progress_bar(iterable=range(0, len(order), _BATCH_SIZE), desc=self._role, leave=False, delay=2):
            batch = self.tokenizer([texts[i] for i in order[start : start + _BATCH_SIZE]], **options).to(
                self.model.device
            )
            with torch.inference_mode():
                parts.append(read(batch, self.model(**batch)).cpu().numpy())
        return np.concatenate(parts)[np.argsort(order)]


@contextlib.contextmanager
def _without_transformers_output() -> Iterator[None]:
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with no_transformers_bars():
            yield
    finally:
        logging.set_verbosity(level)
