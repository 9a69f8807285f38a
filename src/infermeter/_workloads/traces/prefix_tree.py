"""The blocks that a trace's requests share, as a tree. Blocks that only one request has are not kept."""

from itertools import pairwise

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Integers = NDArray[np.integer]
ROOT = 0
_MIX = np.uint64(0x9E3779B97F4A7C15)


class PrefixTree(Struct, frozen=True):
    parents: Integers  # of each node; nodes are numbered depth by depth
    level_starts: list[int]

    def first_rows(self, leaves: Integers) -> Integers:
        """For each node, the first of these rows that has it."""
        first = np.full(len(self.parents), len(leaves), np.int32)
        np.minimum.at(first, leaves, np.arange(len(leaves), dtype=np.int32))
        for start, end in reversed(list(pairwise(self.level_starts))):
            np.minimum.at(first, self.parents[start:end], first[start:end].copy())
        return first


def grow(ids: Integers, starts: Integers, counts: Integers) -> tuple[PrefixTree, Integers]:
    """The tree, and each row's deepest node. An id means the same block only after the same ids."""
    leaves = np.full(len(starts), ROOT, np.int32)
    parents, level_starts = [np.zeros(1, np.int32)], [1]
    rows = np.flatnonzero(counts > 0)
    # With small ids, keys keep the order of the depth before, which makes sorting quick.
    step = np.uint64(2**32) if ids.itemsize <= 4 else _MIX
    while len(rows):
        depth = len(parents) - 1
        keys = ids[starts[rows] + depth].astype(np.uint64) + leaves[rows].astype(np.uint64) * step
        order = np.argsort(keys, kind="stable")
        rows, keys = rows[order], keys[order]
        follows = np.append(False, keys[1:] == keys[:-1])
        shared = follows | np.append(follows[1:], False)
        rows, opens = rows[shared], ~follows[shared]
        parents.append(leaves[rows[opens]])
        leaves[rows] = level_starts[-1] - 1 + np.cumsum(opens)
        level_starts.append(level_starts[-1] + len(parents[-1]))
        rows = rows[counts[rows] > depth + 1]
    return PrefixTree(np.concatenate(parents), level_starts), leaves


def chain_of(depths: Integers, order: Integers) -> tuple[PrefixTree, Integers]:
    """One prefix, of which each row finds `depths` blocks sent before. The row before it brings those that are new."""
    reach, leaves = np.maximum.accumulate(depths[order]), depths.copy()
    rises = np.flatnonzero(np.diff(reach))
    leaves[order[rises]] = reach[rises + 1]
    deepest = int(reach[-1])
    return PrefixTree(np.maximum(np.arange(deepest + 1) - 1, 0), list(range(1, deepest + 2))), leaves
