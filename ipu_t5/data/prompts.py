"""The prompts of the built-in Tasks: from a public data set's record to the text that T5 was trained on.

The functions have the names of the T5 library's preprocessors. A record has the fields that TFDS and the hub give it.
A label is a class index, or -1 where it is withheld.
"""

from __future__ import annotations

import functools
import re
import string
from typing import Any, Dict, Mapping, Sequence

import numpy as np

from ipu_t5.core.errors import UserError

Record = Mapping[str, Any]
TextExample = Dict[str, Any]  # "inputs", "targets" and whatever the postprocessor needs.

UNLABELLED = "<unk>"

# Patterns and their replacements, which TensorFlow's regular expressions must read as Python's do.
SINGLE_SPACES = (r"[ \t\n\f\r]+", " ")  # As TensorFlow reads "\s": without the no-break space.
# With spaces around punctuation, an answer has the same tokens alone as in its passage.
SQUAD_SPACING = [(f"([{re.escape(string.punctuation)}])", r" \1 "), SINGLE_SPACES]
MULTIRC_MARKUP = [("<br>", " "), ("</?b>", "")]

_HIGHLIGHT = re.compile(r"""([.?!"']?)\n@highlight\n""")

_PRONOUNS = ("he", "she", "they", "it", "her", "his", "their", "them", "him")
_STOP = "[.,?!]"


def glue(x: Record, benchmark_name: str, label_names: Sequence[str], feature_names: Sequence[str]) -> TextExample:
    """Inputs such as "rte sentence1: ... sentence2: ...", with the label's word as the target."""
    inputs = " ".join([benchmark_name, *(f"{name}: {x[name]}" for name in feature_names)])
    return {"inputs": inputs, "targets": UNLABELLED if x["label"] == -1 else label_names[x["label"]]}


def stsb(x: Record) -> TextExample:
    """Two sentences, with their similarity rounded to a fifth as the target."""
    # In float32, as T5's data was made: that decides the ties.
    fifths = np.rint(np.float32(x["label"]) * np.float32(5))
    targets = UNLABELLED if x["label"] == -1 else f"{fifths / 5:.1f}"
    return {"inputs": f"stsb sentence1: {x['sentence1']} sentence2: {x['sentence2']}", "targets": targets}


def multirc(x: Record) -> TextExample:
    """As `glue`, without the paragraph's markup, and with the question's index."""
    example = glue(x, "multirc", ("False", "True"), ("question", "answer", "paragraph"))
    inputs = _rewritten(example["inputs"], MULTIRC_MARKUP)
    return {**example, "inputs": inputs, "idx/question": x["idx"]["question"]}


def record(x: Record) -> list[TextExample]:
    """A ReCoRD query, as one example for each of its answers."""
    passage = _HIGHLIGHT.sub(lambda match: f"{match[1] or '.'} ", x["passage"])
    shared = {
        "inputs": f"record query: {x['query']} entities: {', '.join(x['entities'])} passage: {passage}",
        "answers": list(x["answers"]),
        "idx/passage": x["idx"]["passage"],
        "idx/query": x["idx"]["query"],
    }
    return [{**shared, "targets": answer} for answer in x["answers"] or [UNLABELLED]]


def squad(x: Record, include_context: bool = True) -> TextExample:
    """A question and its context, with the first answer as the target and all of them as `answers`."""
    question = _spaced(x["question"])
    answers = [_spaced(answer) for answer in x["answers"]["text"]]
    if include_context:
        inputs = f"question: {question} context: {_spaced(x['context'])}"
    else:
        inputs = f"squad trivia question: {question}"
    return {"inputs": _rewritten(inputs, [SINGLE_SPACES]), "targets": answers[0], "answers": answers}


def summarize(x: Record, article_key: str, summary_key: str) -> TextExample:
    """Inputs such as "summarize: ...", with the summary as the target."""
    return {"inputs": f"summarize: {x[article_key]}", "targets": x[summary_key]}


def translate(x: Record, source_language: str, target_language: str) -> TextExample:
    """Inputs such as "translate English to German: ...". The languages' codes are also the record's keys."""
    prefix = f"translate {_language(source_language)} to {_language(target_language)}"
    return {"inputs": f"{prefix}: {x[source_language]}", "targets": x[target_language]}


@functools.lru_cache(maxsize=None)
def _language(code: str) -> str:
    import babel

    try:
        return str(babel.Locale(code[:2]).english_name)
    except babel.UnknownLocaleError:
        raise UserError(f"{code!r} isn't a language's code. Use two letters, such as 'de'.") from None


def _spaced(text: str) -> str:
    return _rewritten(text, SQUAD_SPACING)


def _rewritten(text: str, rewrites: Sequence[tuple[str, str]]) -> str:
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text)
    return text


def wsc_simple(x: Record, correct_referent_only: bool = False) -> list[TextExample]:
    """A text with its pronoun between stars, and the candidate as the target.

    A false row names a wrong candidate, so it can be evaluated but not trained on.
    """
    if correct_referent_only and x["label"] != 1:
        return []
    words = x["text"].split(" ")
    pronoun = re.sub(r"\W+$", "", x["span2_text"])
    # One validation row's index is a word short.
    near = (x["span2_index"], x["span2_index"] + 1)
    index = next((index for index in near if words[index].startswith(pronoun)), None)
    if index is None:
        raise ValueError(f"word {near[0]} is {words[near[0]]!r}, not the pronoun {pronoun!r}")
    words[index] = f"*{pronoun}* {words[index][len(pronoun) :]}".rstrip()
    return [{"inputs": f"wsc: {' '.join(words)}", "targets": x["span1_text"], "label": x["label"]}]


def definite_pronoun_resolution_simple(x: Record) -> TextExample:
    """A sentence with its pronoun between stars, and the referent as the target."""
    marked = re.sub(f" ({re.escape(x['pronoun'])})(?=[ .,])", r" *\1*", x["sentence"], count=1)
    return {"inputs": f"wsc: {marked}", "targets": x["candidates"][x["label"]]}


def wnli_simple(x: Record) -> TextExample:
    """A WNLI pair in `wsc_simple`'s form.

    The second sentence repeats part of the first, with a candidate in place of a pronoun. This finds both.
    """
    premise, hypothesis = _plain_words(x["sentence1"]), _plain_words(x["sentence2"])
    contexts = {
        index: (_repeated(premise[:index][::-1], hypothesis[::-1])[::-1], _repeated(premise[index + 1 :], hypothesis))
        for index, word in enumerate(premise)
        if word in _PRONOUNS
    }
    index = max(contexts, key=lambda index: sum(map(len, contexts[index])))
    candidate = _as_written(_between(*contexts[index], " ".join(hypothesis)), x["sentence2"])
    words = x["sentence1"].split(" ")
    pronoun = re.sub(f"{_STOP}$", "", words[index])
    words[index] = f"*{pronoun}* {words[index][len(pronoun) :]}".rstrip()
    return {"inputs": f"wsc: {' '.join(words)}", "targets": candidate, "label": x["label"]}


def _plain_words(sentence: str) -> list[str]:
    return [bare for word in sentence.lower().split() if (bare := re.sub(f"{_STOP}$", "", word))]


def _repeated(words: Sequence[str], hypothesis: Sequence[str]) -> Sequence[str]:
    """The longest start of `words` that the hypothesis contains."""
    text = " ".join(hypothesis)
    count = 0
    while count < len(words) and " ".join(words[: count + 1]) in text:
        count += 1
    return words[:count]


def _between(before: Sequence[str], after: Sequence[str], hypothesis: str) -> str:
    """What stands in the pronoun's place. One side's context may have matched elsewhere, so each is tried alone."""
    left = [re.escape(word) for word in before]
    right = [re.escape(word) for word in after]
    patterns = ([*left, "(.+)", *right], ["^(.+)", *right], [*left, "(.+)$"]) if left or right else ()
    return next((match[1] for parts in patterns if (match := re.search(" ".join(parts), hypothesis))), "")


def _as_written(candidate: str, hypothesis: str) -> str:
    """Begins at the candidate's article if it has one, restores its capitals, and drops a possessive ending."""
    words = candidate.split(" ")
    words = words[max((words.index(article) for article in ("a", "an", "the") if article in words), default=0) :]
    match = re.search(f"{_STOP}? ".join(map(re.escape, words)), hypothesis, re.IGNORECASE)
    return re.sub("'s?$", "", match[0] if match else " ".join(words))
