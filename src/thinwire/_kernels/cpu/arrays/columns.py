"""Writing a few rows of a narrow matrix at once, from vectors that each hold a column."""

from collections.abc import Sequence

from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory

ROWS_AT_ONCE = 8


def store_columns(
    out: Memory, row: Vector, columns: Sequence[Vector], count: Vector | None = None
) -> None:
    """Write `ROWS_AT_ONCE` rows of a C-ordered matrix from `row` on; with `count`, that many."""
    width, lanes = len(columns), range(ROWS_AT_ONCE)
    for start in range(0, ROWS_AT_ONCE * width, ROWS_AT_ONCE):
        cells = [divmod(start + lane, width) for lane in lanes]
        piece = columns[0].full(0)
        for column in sorted({column for _, column in cells}):
            picks = (ROWS_AT_ONCE + r if c == column else n for n, (r, c) in enumerate(cells))
            piece = piece.shuffle(picks, columns[column])
        left = None if count is None else count * width - start
        out.store(row * width + start, piece.astype(out.dtype), left)
