"""Classification: the probability of each label, which is the softmax of their scores."""

from __future__ import annotations

from typing import Iterable, Sequence

import numpy as np

from ipu_t5.core.errors import UserError
from ipu_t5.core.setting_names import setting
from ipu_t5.inference.runner import ModelRunner


def chosen_labels(given: Iterable[str] | None, trained: Sequence[str]) -> list[str]:
    """The labels that were `given`, each once, or else those that the model was `trained` on."""
    if given is None:
        if not trained:
            raise UserError(
                f"This model has no record of labels that it was trained on. Give {setting('labels')}, such as "
                "['positive', 'negative']."
            )
        return list(trained)
    labels = list(given) if isinstance(given, Iterable) and not isinstance(given, (str, bytes)) else []
    if not labels or not all(isinstance(label, str) and label.strip() for label in labels):
        raise UserError(
            f"{setting('labels')} must be a list of texts that aren't blank, such as ['positive', 'negative'], "
            f"not {given!r:.80}."
        )
    return list(dict.fromkeys(map(str, labels)))


def label_probabilities(runner: ModelRunner, texts: Sequence[str], labels: Sequence[str]) -> list[dict[str, float]]:
    """For each text, each label's probability, likeliest first."""
    runner, inputs, _ = runner.tokenize("the texts to classify and their labels", texts, labels)
    results = []
    for scores in runner.score_labels(inputs, runner.label_ids(labels, "labels")):
        order = np.argsort(-scores, kind="stable")
        probabilities = np.exp(scores[order] - np.logaddexp.reduce(scores))
        results.append({labels[index]: share for index, share in zip(order.tolist(), probabilities.tolist())})
    return results
