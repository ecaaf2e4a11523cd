"""Where values and their encoded bytes lie, so that one kernel call serves many tensors."""

import functools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.dtypes import Array, Buffer, DType

TILE = 256  # values that a dense codec encodes together
TASK = 64 * TILE  # values in one unit of work for a thread

# A segment is a run of one tensor's values, encoded on its own.
SEGMENT = np.dtype(
    [
        ("start", np.int64),  # of its values, in the flat buffer
        ("count", np.int64),
        ("tensor", np.int64),  # a number that stays with the tensor when buffers are rearranged
        ("position", np.int64),  # of its first value in the tensor
        ("total", np.int64),  # values in the whole tensor
        ("row", np.int64),  # values per row where zero rows must stay zero, else 0
        ("offset", np.int64),  # of its bytes, in the payload
        ("nbytes", np.int64),
        ("first_task", np.int64),
        ("state", np.int64),  # of its values, in a buffer that packs just these segments
    ]
)

# One of the payloads whose weighted mean is decoded.
SOURCE = np.dtype([("seed", np.uint64), ("weight", np.float64)])
_SOURCE_BYTES = struct.Struct("=Qd")
_UNSEEDED = np.frombuffer(_SOURCE_BYTES.pack(0, 1), SOURCE)


def segment_table(rows: Iterable[tuple[int, int, int, int, int, int]]) -> Array:
    """A table of segments from their first six fields."""
    return np.array([(*row, 0, 0, 0, 0) for row in rows], SEGMENT)


def row_length(shape: tuple[int, ...]) -> int:
    """The values in a row: the fewest trailing axes that hold 32, but never the first of several.

    So a mask costs little, and a zero slice along the first axis is always made of whole rows.
    """
    length = shape[-1] if shape else 1
    for extent in reversed(shape[1:-1]):
        length *= extent if length < 32 else 1
    return length


def mask_sizes(segments: Array) -> Array:
    """The bytes in each segment's mask of zero rows."""
    row = np.maximum(segments["row"], 1)
    return -(-(segments["position"] % row + segments["count"]) // (8 * row)) * (segments["row"] > 0)


def one_source(seed: int) -> Array:
    """Read-only."""
    return np.frombuffer(_SOURCE_BYTES.pack(seed, 1), SOURCE) if seed else _UNSEEDED


def starts_of(sizes: Array) -> Array:
    """Where each item begins when items of these sizes are laid end to end."""
    return sizes.cumsum() - sizes


class Layout:
    """Non-empty segments with their `offset` and `nbytes` filled in, and the dtype they decode to.

    Encoders may be given the working dtype instead: gradients with a residual added.
    """

    def __init__(self, segments: Array, dtype: DType, between_ranks: bool = False) -> None:
        self.segments = segments = segments.copy()
        self.dtype, self.between_ranks = dtype, between_ranks
        self._tasks = -(-segments["count"] // TASK)
        segments["first_task"] = starts_of(self._tasks)
        segments["state"] = starts_of(segments["count"])
        self.count = int(segments["count"].sum())
        self.nbytes = int((segments["offset"] + segments["nbytes"]).max(initial=0))
        self.keeps_zero_rows = bool(segments["row"].any())
        self.plans: dict[object, Any] = {}  # what codecs have worked out for it

    @functools.cached_property
    def task_segments(self) -> Array:
        """Each task's segment. It grows with the values, so a refused packet must not build it."""
        return np.repeat(np.arange(len(self.segments)), self._tasks)

    @functools.cached_property
    def is_whole(self) -> bool:
        """Whether it is one run of values with no mask, which does not travel between ranks."""
        is_first = not (self.segments["start"].any() or self.segments["offset"].any())
        return is_first and not (self.keeps_zero_rows or self.between_ranks)

    @functools.cached_property
    def packed(self) -> "Layout":
        """The same payload, for values that lie in a state buffer."""
        segments = self.segments.copy()
        segments["start"] = segments["state"]
        return Layout(segments, self.dtype, self.between_ranks)

    @functools.cached_property
    def state_spans(self) -> list[slice]:
        """Where each segment lies in a state buffer."""
        return [slice(at, at + n) for at, n in self.segments[["state", "count"]].tolist()]

    @functools.cached_property
    def pieces(self) -> tuple[tuple[int, int, int], ...]:
        """Each segment's tensor, position and count: what it is, wherever it lies."""
        return tuple(self.segments[["tensor", "position", "count"]].tolist())


class Blend(NamedTuple):
    """Take `values + weight * carried` for the values, and keep that sum in `result`.

    There is a weight per segment. Both arrays are state buffers, and may be the same one.
    """

    weights: Buffer
    carried: Buffer
    result: Buffer
