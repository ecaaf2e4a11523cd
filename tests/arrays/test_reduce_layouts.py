"""`tw.reduce` gives the same answer however the elements lie in memory."""

import itertools
import math
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.threads import eager_threads

import thinwire as tw

# A shape, the part of it to reduce, and the axes. Each needs several passes or tiles.
LAYOUTS = {
    "flat": ((300_001,), ..., None),
    "rows": ((19, 1100), ..., 1),
    "short rows": ((3001, 3), ..., 1),
    "columns": ((301, 4200), ..., 0),
    "narrow columns": ((2, 40_001, 3), ..., 1),
    "every other": ((140_001,), np.s_[::2], None),
    "far apart": ((35, 2000), np.s_[::-1, ::17], 1),
    "backwards": ((300, 70), np.s_[::-1, ::-1], 0),
    "around a kept axis": ((300, 19, 41), ..., (0, 2)),
}


def terms_of_each_result(x, axis):
    """A matrix with a row per result, and the results' shape."""
    axes = list(range(x.ndim)) if axis is None else np.atleast_1d(axis).astype(int).tolist()
    kept = [i for i in range(x.ndim) if i not in axes]
    shape = [x.shape[i] for i in kept]
    return x.transpose(kept + axes).reshape(math.prod(shape), -1), shape


def assert_matches(x, op, axis, by_hand, dtype=None):
    rows, shape = terms_of_each_result(x, axis)
    result = tw.reduce(x, op, axis, dtype=dtype)
    context = f"shape {x.shape}, strides {x.strides}, axis {axis}"
    assert list(result.shape) == shape, context
    assert result.ravel().tolist() == list(map(by_hand, rows.tolist())), context


def whole_numbers(rng, shape):
    """Their sums are exact in any order."""
    return rng.integers(-(2**20), 2**20, shape).astype(np.float64)


def random_view(rng):
    lengths = rng.choice([1, 2, 3, 18, 33, 70, 300, 1100], rng.integers(1, 6))
    steps = rng.choice([1, 1, 1, -1, 2, -17], len(lengths))
    if math.prod(lengths.tolist()) * math.prod(abs(steps).tolist()) > 200_000:
        return random_view(rng)
    x = whole_numbers(rng, lengths * abs(steps))[tuple(np.s_[::step] for step in steps)]
    if rng.random() < 0.2:
        x = np.broadcast_to(x, (3, *x.shape))
    return x.transpose(rng.permutation(x.ndim))


def test_random_shapes_strides_and_axes():
    rng = np.random.default_rng(0)
    for _ in range(400):
        x = random_view(rng)
        assert_matches(x, "sum", tuple(np.flatnonzero(rng.random(x.ndim) < 0.5)), sum)


@pytest.mark.parametrize(
    ("op", "source", "dtype", "by_hand"),
    [
        ("asum", np.int8, np.int64, lambda terms: sum(map(abs, terms))),
        ("max", np.float16, None, max),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_narrow_dtypes_in_each_kind_of_layout(layout, op, source, dtype, by_hand):
    shape, part, axis = LAYOUTS[layout]
    # All are negative, so a zero from an unused lane would show in a maximum.
    x = np.random.default_rng(0).uniform(-128, -1, shape).astype(source)
    assert_matches(x[part], op, axis, by_hand, dtype)


def test_unusual_strides_along_every_set_of_axes():
    rng = np.random.default_rng(0)
    records = np.zeros((40, 50), [("flag", "u1"), ("value", "f8")])
    records["value"] = whole_numbers(rng, records.shape)
    misaligned = np.zeros(8 * 2000 + 1, np.uint8)[1:].view(np.float64).reshape(40, 50)
    misaligned[...] = records["value"]
    views = [
        records["value"],
        misaligned,
        sliding_window_view(whole_numbers(rng, 400), 40),
        np.broadcast_to(3.0, (50, 600)),
        np.broadcast_to(whole_numbers(rng, (40, 1)), (3, 40, 50)),
        whole_numbers(rng, (700, 3))[:, :2],
    ]
    for x in views:
        for count in range(x.ndim + 1):
            for axes in itertools.combinations(range(x.ndim), count):
                assert_matches(x, "sum", axes, sum)


@pytest.mark.parametrize(
    ("op", "dtype", "beside", "by_hand"),
    [
        ("sum", np.float64, np.nan, sum),
        ("prod", np.float64, np.inf, math.prod),
        ("sum", np.int64, 2**63 - 1, sum),
        ("max", np.float16, np.nan, max),
    ],
)
def test_what_lies_between_the_rows_is_left_out(op, dtype, beside, by_hand):
    whole = np.full((5, 11, 40), beside, dtype)
    x = whole[:, :, 3:23]
    x[...] = np.random.default_rng(0).choice([-2, -1, 1], x.shape)
    for axis in 1, 2:
        assert_matches(x, op, axis, by_hand)


def test_many_alternating_axes():
    x = whole_numbers(np.random.default_rng(0), (2,) * 19)
    assert_matches(x, "sum", tuple(range(0, 19, 2)), sum)


def test_a_broadcast_axis_is_read_once_where_that_is_enough():
    x = np.broadcast_to(np.arange(100.0), (10**12, 100))
    assert tw.reduce(x, "max") == 99


def test_results_own_their_elements():
    x = np.broadcast_to(np.arange(50.0)[::-1], (4, 3, 50))
    result = tw.reduce(x, "sum", axis=0)
    assert result.flags.c_contiguous
    assert result.flags.writeable


@pytest.mark.parametrize("shape", [(3_000_000, 1), (1_000_000, 3), (100_000, 40)])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("dtype", "ulps"), [(np.float32, 0), (np.float64, 32)])
def test_long_sums_are_accurate(shape, order, dtype, ulps):
    # Equal terms round the same way each time: a running sum is off by thousands of ulps.
    x = np.full(shape, 0.1, dtype, order)
    exact = dtype(float(x[0, 0]) * len(x))
    assert np.abs(tw.reduce(x, "sum", axis=0) - exact).max() <= ulps * np.spacing(exact)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_have_the_same_bits_at_any_thread_count(layout):
    shape, part, axis = LAYOUTS[layout]
    x = np.random.default_rng(0).normal(size=shape)[part]
    results = set()
    for threads in (1, 2, 3, 7):
        with eager_threads(threads):
            results.add(tw.reduce(x, "sum", axis).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("part", [np.s_[:, :], np.s_[::-1, ::2], np.s_[:, ::-17]], ids=str)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_the_input_is_not_copied(part, axis):
    x = np.ones((2000, 2000))[part].T
    tw.reduce(x, "sum", axis)
    tracemalloc.start()
    tw.reduce(x, "sum", axis)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 40


def test_no_access_leaves_the_arrays():
    script = """
import numpy, thinwire
for n in (16, 17, 32, 1025):
    for x in (numpy.ones((n, 2 * n))[::-1, ::2], numpy.ones((n, 17 * n))[:, ::-17]):
        for axis in (0, 1):
            assert (thinwire.reduce(x, "sum", axis) == n).all()
for axis in (1, 2):
    assert (thinwire.reduce(numpy.ones((3, 40, 40), "float16"), "sum", axis) == 40).all()
"""
    environment = {**os.environ, "NUMBA_BOUNDSCHECK": "1"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0
