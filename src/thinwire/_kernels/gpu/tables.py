"""The tables that tell each program of a kernel what to do."""

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import tensor

from thinwire._kernels.dtypes import Array, DType, to_tensor
from thinwire._kernels.gpu.kernel import BLOCK
from thinwire._kernels.layout import Layout, mask_sizes, starts_of

# The columns of a table of segments: first those of `SEGMENT`, then where the row mask lies, how
# far into its row the segment begins, and the number of its first block.
_COPIED = ("start", "count", "tensor", "position", "row", "offset", "state")
START, COUNT, TENSOR, POSITION, ROW, OFFSET, STATE = map(tl.constexpr, range(7))
MASK, PHASE, FIRST_BLOCK, COLUMNS = map(tl.constexpr, range(7, 11))


def upload(array: Array, place: torch.device) -> torch.Tensor:
    """The copy is complete on return, so any stream may read it."""
    return to_tensor(array).to(place)


def constant(array: Array, place: torch.device) -> torch.Tensor:
    """`upload`, once for all small arrays with these values."""
    return _constant(array.tobytes(), array.dtype, array.shape, place)


@functools.lru_cache(maxsize=4096)
def _constant(data: bytes, dtype: DType, shape: tuple[int, ...], place: torch.device) -> Any:
    return upload(np.frombuffer(data, dtype).reshape(shape).copy(), place)


def alignment(payloads: torch.Tensor, *sizes: int) -> int:
    """The widest access, up to 4 bytes, that suits these payloads and sums of these sizes."""
    shape, bits = payloads.shape, 4 | payloads.data_ptr()
    if len(shape) > 1 and shape[0] > 1:
        bits |= payloads.stride(0)
    for size in sizes:
        bits |= size
    return bits & -bits


def jobs(counts: Array, size: int, place: torch.device) -> torch.Tensor:
    """A row per program: its segment, and which `size` of that segment's `counts` it handles."""
    parts = -(-counts // size)
    segments = np.repeat(np.arange(len(parts)), parts)
    within = np.arange(len(segments)) - starts_of(parts)[segments]
    return upload(np.stack([segments, within], axis=1).astype(np.int32), place)


@triton.jit
def my_job(segments: tensor, jobs: tensor) -> tuple[tensor, tensor, tensor]:
    """This program's row of `segments`, that row's number, and the program's part of it."""
    job = jobs + 2 * tl.program_id(0)
    number = tl.load(job)
    return segments + number * COLUMNS, number, tl.load(job + 1).to(tl.int64)


@triton.jit
def my_block(segments: tensor, blocks: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """As `my_job`, but with where the block begins in its segment, and how many values it has."""
    segment, number, block = my_job(segments, blocks)
    begin = block * BLOCK
    return segment, number, begin, tl.minimum(tl.load(segment + COUNT) - begin, BLOCK).to(tl.int32)


class Tables:
    """A layout on a GPU."""

    def __init__(self, segments: Array, place: torch.device) -> None:
        self.on_host, self.place = segments, place
        masks = segments["offset"] + segments["nbytes"] - mask_sizes(segments)
        phases = segments["position"] % np.maximum(segments["row"], 1)
        first_blocks = starts_of(-(-segments["count"] // BLOCK.value))
        columns = [*(segments[name] for name in _COPIED), masks, phases, first_blocks]
        self.segments = upload(np.stack(columns, axis=1), place)
        self.blocks = jobs(segments["count"], BLOCK.value, place)
        self.block_count = len(self.blocks)  # a tensor's `len` is slow
        self.offset_bits = int(np.bitwise_or.reduce(segments["offset"]))
        self.extras: dict[object, Any] = {}  # what only some kernels need


_tables: weakref.WeakKeyDictionary[Layout, dict[torch.device, Tables]] = weakref.WeakKeyDictionary()


def tables_of(layout: Layout, place: torch.device) -> Tables:
    """Layouts last from step to step, so each is uploaded once."""
    try:
        return _tables[layout][place]
    except KeyError:
        return _tables.setdefault(layout, {}).setdefault(place, Tables(layout.segments, place))


class Senders(NamedTuple):
    """`SOURCE`s. Between steps only the first seed changes, so the tables are uploaded once."""

    # These two are None for one source, which needs no mean.
    seed_steps: torch.Tensor | None  # what each seed adds to the first
    # Their sum, a power of two that brings it to 1 or less, each, and each one's share of the sum.
    weights: torch.Tensor | None
    sources: int
    first_seed: int


def senders(sources: Array, place: torch.device) -> Senders:
    seeds = sources["seed"]
    if len(seeds) == 1:
        return Senders(None, None, 1, seeds.item())
    tables = _sender_tables((seeds - seeds[0]).tobytes(), sources["weight"].tobytes(), place)
    return Senders(*tables, len(seeds), seeds.item(0))


@functools.lru_cache(maxsize=1024)
def _sender_tables(
    seed_steps: bytes, weights: bytes, place: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    each = np.frombuffer(weights).tolist()
    total, safe = sum(each), 1.0
    while total * safe > 1:
        safe /= 2
    steps = upload(np.frombuffer(seed_steps, np.int64).copy(), place)
    return steps, upload(np.array([total, safe, *each, *(one / total for one in each)]), place)
