"""Short names for absolute paths, for what is meant to be shared. A record may come from any operating system."""

from __future__ import annotations

import re
from typing import Any, Mapping

# "/a", "~/a", "C:\a", "\\server\a", or an address such as "file:///a" or "gs://a". A web address is public.
_ROOT = r"(?:/+|~[\w.-]*[/\\]+|[A-Za-z]:[/\\]+|\\{2,}|(?!https?:)[a-z][a-z0-9+]+://+)(?=[^\s/\\])"
_WHOLE = re.compile(_ROOT)
_WITHIN = re.compile(
    rf"""(?<=(['"`])){_ROOT}.*?(?=\1(?:[\s,.:;)\]}}'"\\]|\Z))"""
    # Without quotes, a space may be part of a folder's name, so it goes on to the last separator of the clause.
    rf"""|(?<![^\s'"`(\[{{=,:;])(?!(?<=:)//){_ROOT}(?:(?:(?![,:;]\s|\s{_ROOT})[^\n"])*[/\\])?[^\s'"`,:;)\]}}]*"""
)
_NOT_PATHS = ("template", "variable_filter")  # A prompt or a pattern may look like one.


class ShortPaths:
    """Replaces each absolute path by its last part. Different paths that end alike are numbered: "base", "base (2)"."""

    def __init__(self) -> None:
        self._paths_by_name: dict[str, list[list[str]]] = {}

    def within(self, value: Any) -> Any:
        """A copy of a JSON value, whose strings may be paths or have some in them, as "Config(cache='/a/b')" does."""
        if isinstance(value, Mapping):
            return {self.within(key): item if key in _NOT_PATHS else self.within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.within(item) for item in value]
        if not isinstance(value, str):
            return value
        return self.name(value) if _WHOLE.match(value) else _WITHIN.sub(lambda found: self.name(found[0]), value)

    def name(self, path: str) -> str:
        parts = re.findall(r"[^/\\]+", path) or ["root"]
        # A checkpoint's own name doesn't say which run it is of.
        name = "/".join(parts[-2:]) if parts[-1].startswith("model.ckpt-") else parts[-1]
        paths = self._paths_by_name.setdefault(name, [])
        if parts not in paths:
            paths.append(parts)
        number = paths.index(parts) + 1
        return name if number == 1 else f"{name} ({number})"
