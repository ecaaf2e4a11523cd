"""The Hadamard transform of a tile, four vectors at a time.

A tile is twice the size of AVX2's registers. Doing all that can be done to four vectors before
going on to the next four halves the trips to the stack, and changes no bit.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

from thinwire._kernels.cpu.dense.tiles import LANES, Tile

# A step maps four vectors to four others. It is also told their places in the tile.
Step: TypeAlias = Callable[[Tile, range], Tile]
Skews: TypeAlias = tuple[float, ...]

NEAR, FAR = 1, 4  # how far apart the four are
_PAIRS = ((0, 1), (2, 3)), ((0, 2), (1, 3))


def in_fours(tile: Tile, stride: int, *steps: Step) -> Tile:
    result = list(tile)
    for first in range(0, LANES, 4) if stride == NEAR else range(4):
        chosen = slice(first, first + 4 * stride, stride)
        for step in steps:
            result[chosen] = step(result[chosen], range(LANES)[chosen])
    return result


def unchanged(four: Tile, places: range) -> Tile:
    return four


def transform(tile: Tile, before: Step, after: Step, down: Skews = (), across: Skews = ()) -> Tile:
    """Transform the columns, transpose, and transform the columns again.

    `down` and `across` skew the first two stages of each. `after` gets vectors `FAR` apart.
    """
    tile = in_fours(tile, NEAR, before, functools.partial(_butterflies, skews=down))
    tile = in_fours(tile, FAR, _butterflies, _transpose)
    tile = in_fours(tile, NEAR, _transpose, functools.partial(_butterflies, skews=across))
    return in_fours(tile, FAR, _butterflies, after)


def _butterflies(four: Tile, places: range, skews: Skews = ()) -> Tile:
    """Two stages. Their matrix is symmetric, so they also undo themselves."""
    rows = list(four)
    for stage, pairs in enumerate(_PAIRS):
        for low, high in pairs:
            a, b = rows[low], rows[high]
            if skews:
                rows[low], rows[high] = a + b * skews[stage], a * skews[stage] - b
            else:
                rows[low], rows[high] = a + b, a - b
    return rows


def _transpose(four: Tile, places: range) -> Tile:
    """Swap vectors with lanes that are as far apart, by shuffles that all processors have."""
    rows = list(four)
    if places.step == NEAR:
        lower = [(i & 12) + (i >> 1 & 1) + (i & 1) * LANES for i in range(LANES)]
        shift, stages = 2, _PAIRS[::-1]
    else:
        lower = [(i & 3) + (i & 4) * 2 + (i >> 3) * LANES for i in range(LANES)]
        shift, stages = 4, _PAIRS
    upper = [pick + shift for pick in lower]
    for pairs in stages:
        for low, high in pairs:
            a, b = rows[low], rows[high]
            rows[low], rows[high] = a.shuffle(lower, b), a.shuffle(upper, b)
    return rows
