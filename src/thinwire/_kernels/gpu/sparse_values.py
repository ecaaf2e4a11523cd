"""What sparse codecs have in common. Positions pass between kernels as a list for all segments."""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from thinwire._kernels.dtypes import Array
from thinwire._kernels.gpu.kernel import BLOCK
from thinwire._kernels.gpu.numbers import rounded, widened, write
from thinwire._kernels.gpu.tables import OFFSET, Tables, jobs, tables_of, upload
from thinwire._kernels.layout import TASK, Layout, starts_of

# The columns of a table of shares: those of `SHARE`, then where the segment's part of the list of
# positions begins, the bits of their unary code, and the first word of their whole code.
KEPT, LOW_BITS, POSITION_BYTES, FIRST_KEPT, UNARY_BITS, FIRST_WORD = map(tl.constexpr, range(6))
SHARE_COLUMNS = tl.constexpr(6)

SPAN = tl.constexpr(TASK)  # values that a program handles in turn
ENTRIES = tl.constexpr(256)  # kept values that a program handles at once
UNARY_BLOCK = tl.constexpr(512)  # and bits of the unary code, about half of which are entries
_GROUP = tl.constexpr(256)  # jobs in a tally


class SparseTables:
    """A layout's shares on a GPU, and the ways to divide the work on them."""

    def __init__(self, tables: Tables, shares: Array) -> None:
        self.segments = tables.segments
        self._counts, self._shares, self._place = tables.on_host["count"], shares, tables.place
        kept, low_bits, nbytes = (shares[name] for name in ("kept", "low_bits", "position_bytes"))
        self._unary_bits, words = kept + ((self._counts - kept) >> low_bits), -(-nbytes // 8)
        columns = [kept, low_bits, nbytes, starts_of(kept), self._unary_bits, starts_of(words)]
        self.shares = upload(np.stack(columns, axis=1), self._place)
        self.kept, self.words = int(kept.sum()), int(words.sum())
        self.offset_bits = tables.offset_bits | int(np.bitwise_or.reduce(nbytes))

    @functools.cached_property
    def by_task(self) -> torch.Tensor:
        return jobs(self._counts, TASK, self._place)

    @functools.cached_property
    def by_entry(self) -> torch.Tensor:
        return jobs(self._shares["kept"], ENTRIES.value, self._place)

    @functools.cached_property
    def by_position_byte(self) -> torch.Tensor:
        return jobs(self._shares["position_bytes"], BLOCK.value, self._place)

    @functools.cached_property
    def by_unary_bit(self) -> torch.Tensor:
        return jobs(self._unary_bits, UNARY_BLOCK.value, self._place)


def sparse_tables(layout: Layout, shares: Array, place: torch.device) -> SparseTables:
    tables, key = tables_of(layout, place), shares.tobytes()
    if key not in tables.extras:
        tables.extras[key] = SparseTables(tables, shares)
    return tables.extras[key]


@triton.jit
def sent_at(
    payload: tensor, segment: tensor, share: tensor, index: tensor, STORED: constexpr
) -> tensor:
    """The bytes of a segment's kept values with these indices."""
    first = payload + tl.load(segment + OFFSET) + tl.load(share + POSITION_BYTES)
    return first + index * (STORED.primitive_bitwidth // 8)


@triton.jit
def send(
    x: tensor,
    payload: tensor,
    segment: tensor,
    share: tensor,
    index: tensor,
    STORED: constexpr,
    ALIGN: constexpr,
) -> None:
    """Store `x` as the segment's kept values with these indices, where it has such."""
    if x.dtype != STORED:
        x = rounded(widened(x), STORED)
    write(sent_at(payload, segment, share, index, STORED), x, index < tl.load(share + KEPT), ALIGN)


def tally_size(jobs: int) -> int:
    """A tally has a count for each job, and before each group of those their sum."""
    return (jobs // _GROUP.value + 1) * (1 + _GROUP.value)


@triton.jit
def record(tally: tensor, job: tensor, count: tensor) -> None:
    """Enter a job's count in a tally that began as zeros."""
    group = tally + job // _GROUP * (1 + _GROUP)
    tl.store(group + 1 + job % _GROUP, count)
    tl.atomic_add(group, count.to(tl.int64), sem="relaxed")


@triton.jit
def _terms_before(tally: tensor, job: tensor) -> tensor:
    index, groups = tl.arange(0, _GROUP), job // _GROUP
    terms = tl.load(tally + groups * (1 + _GROUP) + 1 + index, index < job % _GROUP, 0)
    for first in range(0, groups, _GROUP):
        terms += tl.load(tally + (first + index) * (1 + _GROUP), first + index < groups, 0)
    return terms


@triton.jit
def sum_before(tally: tensor, job: tensor, part: tensor) -> tensor:
    """The counts of a segment's jobs before this one, which is its `part`. It saves a launch."""
    return tl.sum(_terms_before(tally, job) - _terms_before(tally, job - part))
