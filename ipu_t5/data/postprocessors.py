"""seqio postprocessors, under the T5 library's names: from a prediction or a target to what a metric takes."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from ipu_t5.metrics.classification import finite_number

Features = Mapping[str, Any]

_NOTHING: Features = {}
_DETERMINERS = frozenset(
    "a an each every few her his many much my our some that the their these this those which whose your".split()  # noqa: SIM905
)


def lower_text(string: str, **_: Any) -> str:
    return string.lower()


def string_to_float(string: str, default: float = -1.0, **_: Any) -> float:
    """The number that the text spells, or `default`."""
    return finite_number(string, default)


def string_label_to_class_id(string_label: str, label_classes: Sequence[str], default: int = -1, **_: Any) -> int:
    """The label's index in `label_classes`, or `default`."""
    return label_classes.index(string_label) if string_label in label_classes else default


def qa(answer: str, example: Features = _NOTHING, is_target: bool = False) -> str | list[str]:
    """A prediction as it is, or for a target, all of its question's answers."""
    return [_text(each) for each in example["answers"]] if is_target else answer


def multirc(string_label: str, example: Features = _NOTHING, is_target: bool = False) -> dict[str, int]:
    """The class index as `value`, and for a target, its question as `group`."""
    value = {"value": string_label_to_class_id(string_label, ("False", "True"))}
    return {**value, "group": int(example["idx/question"])} if is_target else value


def record(answer: str, example: Features = _NOTHING, is_target: bool = False) -> dict[str, Any]:
    """`qa`'s result as `value`, and for a target, its passage and query as `group`."""
    value = {"value": qa(answer, example, is_target)}
    return {**value, "group": (int(example["idx/passage"]), int(example["idx/query"]))} if is_target else value


def wsc_simple(prediction: str, example: Features = _NOTHING, is_target: bool = False) -> int:
    """Whether the model named the candidate, which is the row's target text whether or not it is the referent."""
    if is_target:
        return int(example["label"])
    found, candidate = _content_words(prediction), _content_words(_text(example["targets_pretokenized"]))
    if not found:  # Silence mustn't earn the rows whose label is 0.
        return -1
    # "Bob" is within "Bob's hat" only by accident.
    same_kind = any("'" in word for word in found) == any("'" in word for word in candidate)
    return int(same_kind and bool(candidate) and (found <= candidate or candidate <= found))


def with_token_count(text: str, example: Features, **_: Any) -> dict[str, Any]:
    """The text as `value`, and the number of the example's target tokens as `tokens`, for `token_loss`."""
    return {"value": text, "tokens": len(example["targets"])}


def _content_words(text: str) -> set[str]:
    return set(text.lower().split()) - _DETERMINERS


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
