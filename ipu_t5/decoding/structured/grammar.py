"""A constraint as a grammar for llguidance, compiled for one vocabulary. Only this module imports that library."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
import warnings
from types import ModuleType, SimpleNamespace
from typing import Any, Iterable, Iterator

import numpy as np

from ipu_t5.core.errors import NotInstalledError, UserError
from ipu_t5.core.setting_names import setting
from ipu_t5.decoding.schemas import literal_text, narrowed, subschemas
from ipu_t5.tokenizers.spelling import Spelling
from ipu_t5.tokenizers.vocabulary import Vocabulary

Matcher = Any  # An `llguidance.LLMatcher`: a place in a grammar. Copies share their lexer, and so are cheap.

REMEDY = (
    "Train the model on such targets, which adds their characters, or use one that has them, as ByT5 and CodeT5 do."
)

_OLDEST_PYTHON = (3, 10)
_WHITESPACE = r" |\n[ \t]{0,32}"  # Enough for `json.dumps`, indented or not, and too little to loop in.


def _llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError:
        remedy = "Run `pip install 'ipu_t5[structured]'`."
        if sys.version_info < _OLDEST_PYTHON:
            remedy = f"It needs Python {'.'.join(map(str, _OLDEST_PYTHON))} or later, so use the model there."
        raise NotInstalledError(f"Structured output needs llguidance, which isn't installed. {remedy}") from None
    return llguidance


@functools.lru_cache(maxsize=4)
def _tokenizer(vocabulary: Vocabulary) -> tuple[Spelling, Any]:
    """llguidance's tokenizer has the vocabulary's ids, and then one for each byte, to ask it about any text."""
    llguidance = _llguidance()
    spelling = Spelling(vocabulary)
    size = len(spelling.tokens)

    class Table(SimpleNamespace):
        def __call__(self, text: bytes) -> list[int]:
            return [size + byte for byte in text]

    table = Table(
        tokens=[*(token or b"<special>" for token in spelling.tokens), *(bytes([byte]) for byte in range(256))],
        special_token_ids=[index for index, token in enumerate(spelling.tokens) if not token],
        eos_token_id=vocabulary.eos_id,
        bos_token_id=None,
    )
    return spelling, llguidance.LLTokenizer(llguidance.TokenizerWrapper(table))


class Grammar:
    """The texts that one of `choices`, `regex` and `json_schema` allows. It refuses what can't be compiled or spelt.

    Attributes:
        name: That of the option.
        start: The matcher before any output. Copy it, to advance it.
    """

    def __init__(self, vocabulary: Vocabulary, name: str, value: Any):
        llguidance = _llguidance()
        self.name = name
        self.spelling, tokenizer = _tokenizer(vocabulary)
        self._size = len(self.spelling.tokens)
        self._needs_distinct_keys = name == "json_schema" and '"minProperties"' in value
        # Left to force the bytes that must come next, it would choose their tokens, and not as the model learnt them.
        lark = '%llguidance {"no_forcing": true}\n'
        if name == "json_schema":
            schema = narrowed(value)
            settings = schema.get("x-guidance", {})
            strict = {"lenient": False, "coerce_one_of": False}
            schema["x-guidance"] = {"whitespace_pattern": _WHITESPACE, **settings, **strict}
            space = '" "? ' if self.spelling.drops_space else ""
            lark += f"start: {space}value\nvalue: %json {json.dumps(schema)}"
        else:
            body = " | ".join(map(_lark_string, value)) if name == "choices" else _lark_regex(value)
            lark += f"start: OUTPUT\nOUTPUT: {self._after_space(vocabulary)}\nTEXT: {body}"
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self.start: Matcher = llguidance.LLMatcher(tokenizer, lark, log_level=0, limits=limits)
        self.allowed(self.start)  # Some faults show only in the first mask.
        if self.start.is_error():
            cause = _cause(self.start.get_error())
            raise UserError(f"This {setting(name)} can't be enforced: {cause:.300}. Mend that part, or leave it out.")

        if name == "json_schema":
            patterns = [pattern for each in subschemas(schema) for pattern in _patterns(each)]
            self._check_spelling([*map(literal_text, subschemas(schema)), *map(_regex_literals, patterns)])
        else:
            self._check_spelling(value if name == "choices" else [_regex_literals(value)])
        if name == "choices" and (lost := [choice for choice in value if not self.accepts(choice)]):
            raise UserError(f"This model's vocabulary drops the space at the start of {lost[0]!r:.80}. Leave it out.")

    def allowed(self, matcher: Matcher) -> np.ndarray:
        """Whether each id may come next, [vocabulary's size]."""
        return (
            np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), count=self._size, bitorder="little") > 0
        )

    def can_follow(self, matcher: Matcher, text: bytes) -> bool:
        """Whether `text` may come next, even if the vocabulary can't spell it."""
        return not matcher.is_stopped() and matcher.validate_tokens([self._size + byte for byte in text]) == len(text)

    def accepts(self, text: str) -> bool:
        """Whether a decoded output is whole and valid."""
        matcher = self.start.deep_copy()
        data = b" " * self.spelling.drops_space + text.encode()
        if not (matcher.consume_tokens([self._size + byte for byte in data]) and matcher.is_accepting()):
            return False
        return not (self._needs_distinct_keys and _repeats_a_key(text))  # llguidance counts each repeat as a property.

    def _after_space(self, vocabulary: Vocabulary) -> str:
        """The terminal for `TEXT` as the tokens write it, before decoding drops the space at its start."""
        if not self.spelling.drops_space:
            return "TEXT"
        unspaced = "(TEXT & ~/ (?s:.*)/)"
        return f'" " TEXT | {unspaced}' if vocabulary.keeps_spaces else f'" "? {unspaced}'

    def _check_spelling(self, texts: Iterable[str]) -> None:
        lacking = [each for each in sorted(set("".join(texts))) if self.spelling.spell(each.encode()) is None]
        if lacking:
            listed = " ".join(map(repr, lacking))
            raise UserError(
                f"This model's vocabulary can't write {listed:.200}, which this {setting(self.name)} needs. {REMEDY}"
            )


def _cause(error: str) -> str:
    """The gist of llguidance's error, without its place in our grammar or its advice on settings that we fix."""
    reason = re.search(r"^error: (.*)", error, re.MULTILINE)  # A regex's comes after a drawing of where.
    line = reason[1] if reason else error.splitlines()[0]
    return re.sub(r"^(at \d+\(\d+\): )+|\. Enable 'coerce_one_of'.*", "", line).rstrip(".:")


def _lark_string(text: str) -> str:
    return _lark_regex("".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text) or "(?:)")


def _lark_regex(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise UserError(f"This {setting('regex')} ends in a lone backslash. Double it, or remove it.")
    return f"/{_llguidance().regex_to_lark(regex, '')}/"


def _patterns(schema: dict[str, Any]) -> list[str]:
    return [*schema.get("patternProperties", ()), *([schema["pattern"]] if "pattern" in schema else [])]


def _regex_literals(regex: str) -> str:
    """The characters that a regex names outside any class, if Python can parse it too."""
    parser: Any = sys.modules.get("re._parser") or sys.modules["sre_parse"]  # `re` has imported it, by either name.

    def literals(node: Any) -> Iterator[str]:
        if isinstance(node, tuple) and node[0] is parser.LITERAL:
            yield chr(node[1])
        elif isinstance(node, (tuple, list, parser.SubPattern)) and not (node and node[0] is parser.IN):
            for child in node:
                yield from literals(child)

    with contextlib.suppress(re.error, RecursionError, OverflowError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return "" if "[:" in regex else "".join(literals(parser.parse(regex)))  # Python misreads [[:alpha:]].
    return ""


def _repeats_a_key(text: str) -> bool:
    repeats: list[bool] = []
    json.loads(text, object_pairs_hook=lambda pairs: repeats.append(len(dict(pairs)) < len(pairs)))
    return any(repeats)
