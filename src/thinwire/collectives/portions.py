"""Dividing tensors among the ranks that average them."""

import math
from collections.abc import Sequence

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire._kernels.layout import TILE, row_length, segment_table, starts_of
from thinwire.codecs.plan import Placed

# Each segment has its own top k and a few bytes of overhead, so none should be needlessly small.
_LARGEST_GRAIN = 16 * TILE
# Owners' loads differ by one grain at most, so this bounds the imbalance.
_GRAINS_PER_OWNER = 64
# A large tensor has several segments per owner, so that it can travel in waves.
_LONGEST_SEGMENT = 1 << 18


def cut(placed: Sequence[Placed], model: Sequence[int], owners: int) -> list[Array]:
    """Each owner's portion, as a table of segments. `model` has every tensor's size.

    The model is dealt out in grains, in turn. So a value's owner does not depend on which tensors
    share a buffer, and neither do results or state.
    """
    grain = min(max(sum(model) // (owners * _GRAINS_PER_OWNER * TILE), 1) * TILE, _LARGEST_GRAIN)
    first_grains = starts_of(-(-np.array(model, np.int64) // grain))
    rows: list[list[tuple[int, int, int, int, int, int]]] = [[] for _ in range(owners)]
    for tensor, start, shape in placed:
        total, position = math.prod(shape), 0
        grains = -(-total // grain)
        turns = owners * -(-total // (owners * _LONGEST_SEGMENT))
        for turn in range(min(turns, grains)):
            count = min(-(-(grains - turn) // turns) * grain, total - position)
            segment = (start + position, count, tensor, position, total, row_length(shape))
            rows[(first_grains[tensor] + turn) % owners].append(segment)
            position += count
    return [segment_table(owned) for owned in rows]


def in_waves(portions: Sequence[Array], waves: int) -> list[list[Array]]:
    """For each wave, each owner's segments in it: about an equal part of that owner's."""
    counts = [portion["count"] for portion in portions]
    numbers = [starts_of(each) * waves // max(each.sum(), 1) for each in counts]
    return [
        [portion[number == wave] for portion, number in zip(portions, numbers, strict=True)]
        for wave in range(waves)
    ]
