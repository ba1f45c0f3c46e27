"""A trie of given outputs, such as labels, so that scoring them computes each shared prefix once."""

from __future__ import annotations

from typing import Sequence

import numpy as np


class Trie:
    """The distinct prefixes of some targets. Each is a node, and needs a row of logits. A whole target needs none.

    Nodes are numbered depth first from the empty prefix. So a node's parent is the latest one of a lesser depth.

    Attributes:
        depths: The length of each node's prefix.
        nodes: int64 [tokens]: for the tokens of one target after another, the node that each follows.
        tokens: int64 [tokens]: those tokens.
    """

    def __init__(self, targets: Sequence[Sequence[int] | np.ndarray]):
        self._targets: list[list[int]] = [np.asarray(target).tolist() for target in targets]
        self.depths = [0]
        self._owners = [0]  # For each node, a target that begins with its prefix.
        children: dict[tuple[int, int], int] = {}
        paths = [[0] for _ in self._targets]
        for index in sorted(range(len(paths)), key=self._targets.__getitem__):
            path = paths[index]
            for token in self._targets[index][:-1]:
                path.append(children.setdefault((path[-1], token), len(self.depths)))
                if path[-1] == len(self.depths):
                    self.depths.append(len(path) - 1)
                    self._owners.append(index)
        self.nodes, self.tokens = (np.concatenate(each).astype(np.int64) for each in (paths, self._targets))
        self.longest = max(map(len, paths))
        self._starts = np.cumsum([0, *map(len, paths[:-1])])
        self._by_node = np.argsort(self.nodes, kind="stable")
        self._bounds = np.searchsorted(self.nodes[self._by_node], np.arange(len(self) + 1))

    def __len__(self) -> int:
        return len(self.depths)

    def prefix(self, node: int) -> list[int]:
        return self._targets[self._owners[node]][: self.depths[node]]

    def last_token(self, node: int) -> int:
        return self._targets[self._owners[node]][self.depths[node] - 1]

    def following(self, first: int, end: int) -> np.ndarray:
        """The indices in `tokens` of those that follow the nodes from `first` up to `end`."""
        return self._by_node[self._bounds[first] : self._bounds[end]]

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Sums a value for each of `tokens` into one for each target."""
        return np.add.reduceat(values, self._starts)
