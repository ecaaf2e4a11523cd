"""Where matrices and their low-rank factors lie, so that one kernel call serves many."""

import functools
from typing import Literal

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire._kernels.layout import TASK, Layout, starts_of

# A matrix is close to left @ right. Both factors are in C order, and in the working dtype.
MATRIX = np.dtype(
    [
        ("start", np.int64),  # of its values, in the flat buffer
        ("state", np.int64),  # of its values, in a state buffer
        ("rows", np.int64),
        ("columns", np.int64),
        ("rank", np.int64),
        ("left", np.int64),  # of its (rows, rank) factor, among the left factors
        ("right", np.int64),  # of its (rank, columns) factor, among the right factors
    ]
)

# One unit of work: some rows, or some columns, of a matrix.
SLICE = np.dtype([("matrix", np.int64), ("first", np.int64), ("last", np.int64)])

type Side = Literal["left", "right"]

STRIP = 32  # columns in one unit of work

# Before they are made orthonormal, vectors are rounded to whole numbers up to this. Their
# products then add up exactly in any order, so that every processor gets the same bits.
GRID = 2.0**15
# A vector that keeps less of its squared length than this, beside the earlier ones, becomes zero.
DEPENDENT = 1e-7


class Matrices:
    """The segments of `layout`, each a whole tensor with rows of `row` values."""

    def __init__(self, layout: Layout, rank: int) -> None:
        segments = layout.segments
        self.layout, self.rank = layout, rank
        self.table = table = np.zeros(len(segments), MATRIX)
        table["start"], table["state"], table["rank"] = segments["start"], segments["state"], rank
        table["columns"], table["rows"] = segments["row"], segments["count"] // segments["row"]
        table["left"] = starts_of(table["rows"] * rank)
        table["right"] = starts_of(table["columns"] * rank)
        self.left_count = int(table["rows"].sum()) * rank
        self.right_count = int(table["columns"].sum()) * rank
        self.bands = _slices(table["rows"], -(-TASK // (4 * table["columns"])) * 4)
        self.strips = _slices(table["columns"], np.full(len(table), STRIP))

    @functools.cached_property
    def packed(self) -> "Matrices":
        """The same matrices, in a state buffer."""
        return Matrices(self.layout.packed, self.rank)


def _slices(lengths: Array, steps: Array) -> Array:
    counts = -(-lengths // steps)
    slices = np.zeros(counts.sum(), SLICE)
    slices["matrix"] = matrix = np.repeat(np.arange(len(counts)), counts)
    slices["first"] = (np.arange(len(slices)) - starts_of(counts)[matrix]) * steps[matrix]
    slices["last"] = np.minimum(slices["first"] + steps[matrix], lengths[matrix])
    return slices
