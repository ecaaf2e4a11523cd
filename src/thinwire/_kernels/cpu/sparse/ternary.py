"""Between top-k's payloads of bfloat16 values and ternary ones; see `codecs/ternary.py`."""

import functools

import numpy as np
from numba import float64, int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.jit import Kernel, kernel, reads, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import BFLOAT16, FLOAT32, FLOAT64, Array
from thinwire._kernels.formats import DIGITS_PER_BYTE, MAGNITUDE_BYTES, SHARE
from thinwire._kernels.layout import SEGMENT, Layout

_LANES = 8
_PLACES = (*(3**i for i in range(DIGITS_PER_BYTE)), *[0] * (_LANES - DIGITS_PER_BYTE))
# The digits of each byte, a row of lanes each.
_DIGITS = (np.arange(256)[:, None] // 3 ** np.arange(_LANES) % 3).astype(np.uint16).ravel()


@traced
def _sums(
    values: Memory, at: Vector, count: Vector, floor: Vector, sums: tuple[Vector, ...]
) -> tuple[Vector, ...]:
    """Add the count, the sum and the sum of squares of the sizes above `floor`."""
    sizes = abs(values.load(2 * at, _LANES, BFLOAT16, count).astype(FLOAT64))
    ones = (sizes > floor).select(sizes.full(1), 0)
    return sums[0] + ones, sums[1] + ones * sizes, sums[2] + ones * sizes * sizes


@traced
def _zeros(floor: Vector) -> tuple[Vector, ...]:
    return (floor.full(0).repeat(_LANES),) * 3


@traced
def _totals(sums: tuple[Vector, ...]) -> tuple[Vector, ...]:
    return tuple(each.fold(Vector.__add__) for each in sums)


@traced
def _store_magnitude(own: Memory, magnitude: Vector) -> None:
    own.store(0, magnitude.astype(FLOAT32).astype(BFLOAT16))


@traced
def _byte(values: Memory, at: Vector, count: Vector, floor: Vector) -> Vector:
    some = values.load(2 * at, _LANES, BFLOAT16, count).astype(FLOAT32)
    places = some.full(_PLACES, np.int32)
    terms = (abs(some) > floor).select((some < 0).select(2 * places, places), 0)
    return terms.fold(Vector.__add__)


@traced
def _expand(own: Memory, digits: Memory, byte: Vector, values: Memory, at: Vector) -> None:
    """It writes all lanes, so a few values too many."""
    magnitude = own.load(0, 1, np.uint16)
    some = digits.load(byte.astype(np.int64) * _LANES, _LANES)
    values.store(2 * at, (some == 0).select(some, (some - 1 << 15) ^ magnitude))


@functools.cache
def _packer() -> Kernel:
    @kernel(
        *(reads(np.uint8), reads(SEGMENT), reads(SEGMENT), reads(SHARE), writes(np.uint8)),
        *(int64, int64),
    )
    def pack_segments(
        staged: Array,
        staged_segments: Array,
        segments: Array,
        shares: Array,
        payload: Array,
        first: int,
        last: int,
    ) -> None:
        for number in range(first, last):
            source, own = (
                staged[staged_segments[number].offset :],
                payload[segments[number].offset :],
            )
            kept, positions = shares[number].kept, shares[number].position_bytes
            values, floor = source[positions:], float64(0)
            for is_final in (False, True):
                sums = _zeros(floor)
                for at in range(0, kept, _LANES):
                    sums = _sums(values, at, kept - at, floor, sums)
                count, total, squares = _totals(sums)
                if is_final:
                    _store_magnitude(own, total / max(count, 1))
                elif total > 0:
                    floor = float64(np.float32(squares / total / 2))
            for i in range(positions):
                own[MAGNITUDE_BYTES + i] = source[i]
            digits = own[MAGNITUDE_BYTES + positions :]
            for i, at in enumerate(range(0, kept, DIGITS_PER_BYTE)):
                digits[i] = _byte(values, at, kept - at, floor)

    return pack_segments


@functools.cache
def _unpacker() -> Kernel:
    @kernel(
        *(reads(np.uint8, 2), reads(SEGMENT), reads(SEGMENT), reads(SHARE), reads(np.uint16)),
        *(writes(np.uint8, 2), int64, int64),
    )
    def unpack_segments(
        payloads: Array,
        staged_segments: Array,
        segments: Array,
        shares: Array,
        table: Array,
        staged: Array,
        first: int,
        last: int,
    ) -> None:
        for number in range(first, last):
            kept, positions = shares[number].kept, shares[number].position_bytes
            for row in range(len(payloads)):
                own = payloads[row][segments[number].offset :]
                target = staged[row][staged_segments[number].offset :]
                for i in range(positions):
                    target[i] = own[MAGNITUDE_BYTES + i]
                digits, values = own[MAGNITUDE_BYTES + positions :], target[positions:]
                for i, at in enumerate(range(0, kept, DIGITS_PER_BYTE)):
                    _expand(own, table, digits[i], values, at)

    return unpack_segments


def pack(staged: Array, places: Layout, layout: Layout, shares: Array, payload: Array) -> None:
    tables = places.segments, layout.segments, shares
    crew.run(_packer(), len(shares), staged.nbytes, staged, *tables, payload)


def unpack(payloads: Array, places: Layout, layout: Layout, shares: Array, staged: Array) -> None:
    tables = places.segments, layout.segments, shares, _DIGITS
    crew.run(_unpacker(), len(shares), staged.nbytes, payloads, *tables, staged)
