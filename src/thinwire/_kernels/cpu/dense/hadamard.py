"""The Hadamard transform of a tile, four vectors at a time.

A tile is twice the size of AVX2's registers. Doing all that can be done to four vectors before
going on to the next four halves the trips to the stack, and changes no bit.
"""

import functools
from collections.abc import Callable

import numpy as np

from thinwire._kernels.cpu.dense.tiles import LANES, Tile
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.dtypes import FLOAT32

# A step maps four vectors to four others. It is also told their places in the tile.
type Step = Callable[[Tile, range], Tile]
# Gives a row of the tile. Making each only when it is needed keeps it off the stack.
type Rows = Callable[[int], Vector]
type Skews = tuple[float, ...]

NEAR, FAR = 1, 4  # how far apart the four are
_PAIRS = ((0, 1), (2, 3)), ((0, 2), (1, 3))


def flip(vector: Vector, bits: Vector, bit: int) -> Vector:
    """Negate the lanes in which `bit` of `bits` is set."""
    return (vector.view(np.uint32) ^ (bits << (31 - bit)) & 1 << 31).view(FLOAT32)


def flips(signs: Vector, first_bit: int) -> Step:
    return lambda four, places: [
        flip(vector, signs, first_bit + i) for vector, i in zip(four, places, strict=True)
    ]


def transform(rows: Rows, after: Step, down: Skews = (), across: Skews = ()) -> Tile:
    """Transform the columns, transpose, and transform the columns again.

    `down` and `across` skew the first two stages of each. `after` gets vectors `FAR` apart.
    """
    tile = _in_fours(rows, NEAR, functools.partial(_butterflies, skews=down))
    tile = _in_fours(tile.__getitem__, FAR, _butterflies, _transpose)
    tile = _in_fours(
        tile.__getitem__, NEAR, _transpose, functools.partial(_butterflies, skews=across)
    )
    return _in_fours(tile.__getitem__, FAR, _butterflies, after)


def _in_fours(rows: Rows, stride: int, *steps: Step) -> Tile:
    result: dict[int, Vector] = {}
    for first in range(0, LANES, 4) if stride == NEAR else range(4):
        places = range(first, first + 4 * stride, stride)
        four: Tile = [rows(i) for i in places]
        for step in steps:
            four = step(four, places)
        result.update(zip(places, four, strict=True))
    return [result[i] for i in range(LANES)]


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
