"""Top-k's encoding pass: each task stores its values that make the cut, and their positions."""

import functools

import numpy as np
from numba import int64

from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.bits import append_ones
from thinwire._kernels.cpu.jit import Kernel, kernel, reads, writes
from thinwire._kernels.cpu.sparse.elias_fano import task_bytes, write
from thinwire._kernels.cpu.sparse.magnitudes import WORD, above, equal, keys_of
from thinwire._kernels.cpu.sparse.sparse_values import gatherer, task_offsets, task_span
from thinwire._kernels.cpu.sparse.topk_cut import CUT, find_cuts
from thinwire._kernels.dtypes import Array, DType, storage
from thinwire._kernels.formats import SHARE
from thinwire._kernels.layout import SEGMENT, Layout


@functools.cache
def _encoder(dtype: DType, stored: DType) -> Kernel:
    load, gather = keys_of(dtype).load, gatherer(dtype, stored)

    @kernel(
        *(reads(dtype), reads(SEGMENT), reads(np.int64), reads(SHARE), reads(CUT)),
        *(writes(np.uint8), int64, int64),
    )
    def encode_tasks(
        values: Array,
        segments: Array,
        task_segments: Array,
        shares: Array,
        cuts: Array,
        payload: Array,
        first: int,
        last: int,
    ) -> None:
        offsets, scratch = task_offsets(), task_bytes()
        for task in range(first, last):
            segment, share = segments[task_segments[task]], shares[task_segments[task]]
            begin, end = task_span(segment, task)
            source, cut = values[segment.start + begin : segment.start + end], cuts[task]
            threshold, ties, wanted = cut.threshold, cut.ties, cut.count
            at = count = 0
            while count < wanted and at < len(source):
                keys = load(source, at)
                chosen = above(keys, threshold)
                tied = equal(keys, threshold) if ties > 0 else 0
                while tied and ties > 0:
                    chosen, tied, ties = chosen | (tied & -tied), tied & (tied - 1), ties - 1
                count = append_ones(chosen, at, offsets, count)
                at += WORD
            # The counts differ only if another thread is changing the values.
            if count == wanted > 0:
                own = payload[segment.offset :]
                gather(source, offsets, cut.first, count, own, share)
                write(own, segment, share, begin, offsets, cut.first, count, scratch)

    return encode_tasks


def encode(values: Array, layout: Layout, shares: Array, stored: DType, payload: Array) -> None:
    """Store the values of largest magnitude in each segment, and their positions."""
    cuts = find_cuts(values, layout, shares, payload)
    crew.run(
        _encoder(values.dtype, stored),
        len(cuts),
        layout.count * values.itemsize,
        *(storage(values), layout.segments, layout.task_segments, shares, cuts, payload),
    )
