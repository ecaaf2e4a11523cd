"""Where matrices and their low-rank factors lie, so that one kernel call serves many."""

import functools
from typing import Literal, NamedTuple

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
_STOREY = 512  # rows at most, unless the rank is high

# Before they are made orthonormal, vectors are rounded to whole numbers up to this. Their
# products then add up exactly in any order, so that every processor gets the same bits.
GRID = 2.0**15
# A vector that keeps less of its squared length than this, beside the earlier ones, becomes zero.
DEPENDENT = 1e-7


class Storeys(NamedTuple):
    """Tall matrices cut into shorter ones, each with a right factor of its own.

    A thread then sums the columns of rows that it has just read, and no other thread's.
    """

    table: Array
    strips: Array
    firsts: Array  # of each matrix, and one past the last
    right_count: int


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

    @functools.cached_property
    def storeys(self) -> "Storeys":
        table, rank = self.table, self.rank
        rows, most = table["rows"], max(_STOREY, 64 * rank)
        # An even number of nearly equal ones, so that two threads end together.
        counts = np.where(rows > most, -(-rows // (2 * most)) * 2, 1)
        cuts = _slices(rows, -(-rows // (8 * counts)) * 8)
        own = table[cuts["matrix"]]
        own["state"] += cuts["first"] * own["columns"]
        own["left"] += cuts["first"] * rank
        own["rows"], own["right"] = cuts["last"] - cuts["first"], starts_of(own["columns"] * rank)
        firsts = cuts["matrix"].searchsorted(np.arange(len(table) + 1))
        strips = _slices(own["columns"], np.full(len(own), STRIP))
        return Storeys(own, strips, firsts, int(own["columns"].sum()) * rank)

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
