"""Decoding: its options, the searches, and the KV caches that they run on."""

from typing import TYPE_CHECKING

from ipu_t5.decoding.options import SearchConfig

if TYPE_CHECKING:
    from ipu_t5.decoding.search import Decoder, Hypothesis, Prompt, decode

__all__ = ["Decoder", "Hypothesis", "Prompt", "SearchConfig", "decode"]


def __getattr__(name: str) -> object:
    """The searches load torch, which reading the options mustn't."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ipu_t5.decoding import search

    return getattr(search, name)
