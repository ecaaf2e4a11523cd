"""Driving a sparse codec over many segments, as a mean between ranks does."""

import numpy as np
import pytest
from support.threads import eager_threads

from thinwire._kernels.layout import SOURCE, Layout, segment_table, starts_of

GAP = 3  # values and bytes between segments, which a codec must leave alone
UNTOUCHED = 0xA5


@pytest.fixture(autouse=True)
def three_eager_threads():
    with eager_threads(3):
        yield


def layout_of(codec, counts, dtype, between_ranks=False):
    """Whole tensors of these sizes, with gaps between their values and between their bytes."""
    starts = starts_of(np.array(counts) + GAP)
    segments = segment_table((starts[i], n, i, 0, n, 0) for i, n in enumerate(counts))
    segments["nbytes"] = codec.sizes(segments, np.dtype(dtype))
    segments["offset"] = starts_of(segments["nbytes"] + GAP)
    return Layout(segments, np.dtype(dtype), between_ranks)


def spans(layout):
    """Each segment's values and bytes."""
    rows = layout.segments[["start", "count", "offset", "nbytes"]].tolist()
    return [(slice(start, start + n), slice(at, at + size)) for start, n, at, size in rows]


def length(layout):
    return spans(layout)[-1][0].stop


def encoded(codec, values, layout, seed=0, blend=None):
    payload = np.full(layout.nbytes, UNTOUCHED, np.uint8)
    codec.encode(values, layout, payload, seed, blend)
    return payload


def decoded(codec, payloads, layout, seeds=(0,), weights=(1,)):
    """The weighted mean, with 7 in the gaps, and whether it is finite."""
    out = np.full(length(layout), 7, layout.dtype)
    sources = np.array(list(zip(seeds, weights, strict=True)), SOURCE)
    return out, codec.decode(np.atleast_2d(payloads), sources, layout, out)


def random_values(rng, size, dtype):
    """Integers cover their whole range."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).copy()
    return rng.standard_normal(size).astype(dtype)
