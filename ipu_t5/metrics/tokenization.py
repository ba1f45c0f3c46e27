"""The tokenizers of the text metrics, for any script, and how the references choose among them.

Predictions never choose, so two checkpoints' scores compare.
"""

from __future__ import annotations

import functools
import sys
import unicodedata
from typing import Iterable, Sequence

import regex

ASCII = "ascii"  # The rules of ROUGE and SQuAD as published, which know only English.
UNICODE = "unicode"

_UNSPACED_SCRIPTS = (
    "Han", "Hiragana", "Katakana", "Bopomofo", "Yi", "Thai", "Lao", "Khmer", "Myanmar",
    "Tai_Le", "New_Tai_Lue", "Tai_Tham", "Tai_Viet", "Javanese", "Balinese",
)  # fmt: skip
_KANA_LONG_VOWEL = "\u30fc"  # It has no script.
_IN_UNSPACED = "".join(rf"\p{{{script}}}" for script in _UNSPACED_SCRIPTS) + _KANA_LONG_VOWEL
_UNSPACED = regex.compile(rf"(?=[\p{{L}}\p{{N}}])[{_IN_UNSPACED}]\p{{M}}*")  # One character, with its marks.
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*")
_HAN = regex.compile(r"\p{Han}")
# Letters and digits of other scripts, and punctuation that English doesn't use, such as guillemets.
_OTHER_SCRIPT = regex.compile(r"(?![\p{Latin}\p{Common}\p{Inherited}])[\p{L}\p{N}]")
_OTHER_PUNCTUATION = regex.compile(r"(?![\x00-\x7f\xa7\xb6\xb7\u2010-\u2019\u201c\u201d\u2020-\u2037])\p{P}")
_INVISIBLE = regex.compile(r"[\p{Cf}\p{Variation_Selector}]|(?<=i)\u0307")  # The last is left by folding Turkish İ.
# A full stop also stands in numbers and addresses, so it needs a space, or a script without spaces, after it.
_SENTENCE_END = regex.compile(rf"(?!\.)\p{{Sentence_Terminal}}|\.(?=[\s{_IN_UNSPACED}])")

_ENGLISH_WORDS = frozenset(["the", "and", "of", "with", "that", "this", "from", "his", "she"])
_RARE = 0.01  # English has the odd "café", or a name in Chinese. German has an accent in about one word of 20.
_NEARLY_ALL = 0.9


def word_tokenizers(references: Sequence[str]) -> list[str]:
    """For each row, `ASCII` if the references are English and this one is mostly Latin, and otherwise `UNICODE`.

    An accent counts against English only in a row with none of its commonest words. There, a capitalized word is taken
    for a name, unless such words make up half of the text.
    """
    rows = [words(text) for text in references]
    total = sum(map(len, rows))
    unusual = []
    for row in rows:
        is_english = not _ENGLISH_WORDS.isdisjoint(map(str.lower, row))
        unusual += [word for word in row if has_other_script(word) or not (is_english or word.isascii())]
    foreign = sum(not word[0].isupper() or has_other_script(word) for word in unusual)
    foreign += sum(len(_OTHER_PUNCTUATION.findall(text)) for text in references)
    if foreign > _RARE * total or 2 * len(unusual) >= total > 0:
        return [UNICODE] * len(rows)
    return [UNICODE if 2 * sum(map(has_other_script, row)) >= len(row) > 0 else ASCII for row in rows]


def bleu_tokenizers(references: Sequence[str], spaced: str) -> list[str]:
    """For each row, sacreBLEU's "zh" for Chinese, "char" for other scripts without spaces, or else `spaced`."""
    unspaced = [_UNSPACED.findall(text) for text in references]
    count = sum(map(len, unspaced))
    if not count:
        return [spaced] * len(references)
    sizes = [len(words(text)) for text in references]
    # A stray row is in such a script only if half of it is. Where there is more of it, one character is enough.
    least = 0.0 if count > _RARE * sum(sizes) else 0.5
    chosen = [bool(own) and len(own) >= least * size for own, size in zip(unspaced, sizes)]
    is_chinese = sum(bool(_HAN.match(character)) for own in unspaced for character in own) >= _NEARLY_ALL * count
    name = "zh" if is_chinese else "char"
    if sum(chosen) >= _NEARLY_ALL * len(chosen):  # One tokenizer for a corpus in one language, as in sacreBLEU.
        return [name] * len(chosen)
    return [name if is_chosen else spaced for is_chosen in chosen]


def words(text: str) -> list[str]:
    """Runs of letters and digits with their combining marks. Where a script has no spaces, each character is one."""
    return _WORD.findall(space_characters(text))


def space_characters(text: str) -> str:
    """Puts spaces around each character of a script that has none."""
    return text if text.isascii() else _UNSPACED.sub(r" \g<0> ", text)


def fold_case(text: str) -> str:
    """The text without case, compatibility forms or invisible characters. A model writes NFKC, unlike references."""
    caseless = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return _INVISIBLE.sub("", caseless.replace("\u200b", " "))


def split_sentences(text: str) -> str:
    """The text with each sentence on a line of its own."""
    return _SENTENCE_END.sub("\n", text)


def has_other_script(text: str) -> bool:
    """Whether it has a letter or a digit that isn't Latin."""
    return not text.isascii() and bool(_OTHER_SCRIPT.search(text))


def tokenizer_name(tokenizers: Iterable[str]) -> str:
    """The entry that names a result's tokenizers, such as "zh" or "intl+zh".

    seqio's Evaluator takes any value for a number unless it is a `seqio.metrics.Text`, so where seqio is in use, this
    string is one of those too.
    """
    name = "+".join(sorted(set(tokenizers)))
    seqio_metrics = sys.modules.get("seqio.metrics")
    return _text_metric(seqio_metrics.Text)(name) if seqio_metrics else name


@functools.lru_cache(maxsize=None)
def _text_metric(base: type) -> type:
    class TokenizerName(str, base):
        def __init__(self, name: str):
            self.textdata = str(name)

        def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[str]]:
            return str, (self.textdata,)

    return TokenizerName
