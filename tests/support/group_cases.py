"""What every transport must do. A case runs on all ranks, which can work out all the data."""

import math
import traceback
from collections import defaultdict

import ml_dtypes
import numpy as np
import pytest

import thinwire as tw

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def run_all(group):
    """Each case's outcome on this rank. The ranks are out of step after a failure, so it stops."""
    report = dict.fromkeys(CASES, "not reached")
    for name, function in CASES.items():
        try:
            function(group)
            assert group.sum(1) == group.size, "the group is no longer usable"
        except BaseException:
            return report | {name: traceback.format_exc()}
        report[name] = "passed"
    return report


def same(actual, expected):
    assert type(actual) is type(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():  # going through lists takes seconds
        np.testing.assert_equal(actual.tolist(), expected.tolist())


def everyones(group, shape, dtype):
    """An array per rank, of eighths or whole numbers, so that sums in float64 are exact."""
    numbers = np.random.default_rng(0).integers(0, 1000, (group.size, *shape)) / 8
    return numbers.astype(dtype)


def same_bits_everywhere(group, *arrays):
    digest = hash(tuple(np.frombuffer(b"".join(a.tobytes() for a in arrays), np.uint8).tolist()))
    assert len(set(memoryview(group.transport.gather(np.int64(digest).tobytes())).cast("q"))) == 1


@case
def messages_match_in_the_order_started(group):
    transport, lengths = group.transport, (300_000, 0, 1, 70_000)
    inboxes, waits = [], []
    for turn, length in enumerate(lengths):
        message = np.frombuffer(bytes([10 * group.rank + turn]) * length, np.uint8)  # read-only
        inboxes.append({peer: np.empty(length, np.uint8) for peer in transport.peers})
        waits.append(transport.start(dict.fromkeys(transport.peers, message), inboxes[-1]))
    for wait in [*reversed(waits), *waits]:
        wait()
    for turn, inbox in enumerate(inboxes):
        for peer, message in inbox.items():
            assert (message == 10 * peer + turn).all()


@case
def all_ranks_are_on_this_machine(group):
    assert group.machines == (0,) * group.size


@case
def sum_and_max_of_arrays(group):
    # In the frame, just past it, sent whole, and in shares that do not divide evenly.
    for shape in (), (0,), (3, 0), (2, 3), (32,), (33,), (257,), (11, 3001):
        for dtype in np.float64, np.float32, ml_dtypes.bfloat16, np.int8, np.uint64, bool:
            arrays = everyones(group, shape, dtype)
            mine = arrays[group.rank, ...]
            before = mine.copy()
            total = {np.int8: np.int64, bool: np.int64}.get(dtype, dtype)
            for actual, expected in (
                (group.sum(mine), arrays.astype(np.float64).sum(0).astype(total)),
                (group.max(mine), arrays.max(0)),
            ):
                assert (actual.dtype, actual.shape) == (expected.dtype, shape)
                assert actual.tobytes() == expected.tobytes()
                assert not np.shares_memory(actual, mine)
            assert mine.tobytes() == before.tobytes()


@case
def layouts_may_differ_between_ranks(group):
    for shape in (2, 3), (150, 100):
        arrays = everyones(group, shape, np.float32)
        mine = arrays[group.rank]
        layouts = np.asfortranarray(mine), mine.astype(">f4"), mine.repeat(2, 1)[:, ::2]
        same(group.sum(layouts[group.rank % 3]), arrays.sum(0))


@case
def inexact_sums_have_the_same_bits_everywhere(group):
    rng = np.random.default_rng(group.rank)
    for n in 5, 500, 10_000:
        same_bits_everywhere(group, group.sum(rng.normal(size=n) * 10.0 ** rng.integers(-9, 9, n)))


@case
def numbers_stay_numbers(group):
    rank, size = group.rank, group.size
    assert group.sum(2**60 + 1) == size * (2**60 + 1)
    assert group.sum(0.5) == size / 2
    assert group.max(-rank) == 0
    assert math.isnan(group.max(math.nan if rank == size // 2 else 1.0))
    for scalar in np.float32, np.float64, np.int64:
        same(group.sum(scalar(2)), scalar(2 * size))
    same(group.max([rank, -rank]), np.array([size - 1, 0]))


@case
def a_rank_may_have_no_data(group):
    losses = [0.5] * group.rank
    count = sum(range(group.size))
    assert group.sum(sum(losses)) == count / 2
    assert group.max(max(losses, default=-math.inf)) == (0.5 if count else -math.inf)
    mean = group.ratio(sum(np.float32(losses)), len(losses))
    assert mean == 0.5 if count else math.isnan(mean)


@case
def ratio_divides_the_sums(group):
    ranks = range(group.size)
    assert group.ratio(1, group.rank + 1) == group.size / sum(rank + 1 for rank in ranks)
    assert math.isnan(group.ratio(1, 0))
    assert math.isnan(group.ratio(1.0, 1 if group.rank else -group.size))
    same(group.ratio([3, 3, 3], [2, 0, -1]), np.array([1.5, np.nan, np.nan]))


@case
def splits_follow_the_table(group):
    holder, x = group.size - 1, np.array([group.rank + 1.0])
    for split in "row", "column", "vertical":
        view = group.with_split(split, label_rank=holder)
        ranks = range(group.size) if split == "row" else [group.rank]
        same(view.sum(x), np.array([sum(rank + 1.0 for rank in ranks)]))
        assert view.max(group.rank) == max(ranks)
        assert view.ratio(group.rank, 2) == sum(ranks) / (2 * len(ranks))
        assert math.isnan(view.ratio(1, 0))
        assert view.should_have_labels == (split != "vertical" or group.rank == holder)
        source = holder if split == "vertical" else group.rank
        assert view.apply_with_labels(lambda: group.rank) == source
        assert view.with_split("row").sum(1) == group.size


@case
def any_rank_may_hold_the_labels(group):
    results = [
        np.array(1.5),
        np.empty((0, 3), np.int16),
        np.arange(600, dtype=">u2").reshape(20, 30).T,
        np.arange(50_001).astype(ml_dtypes.bfloat16),
        np.array(["cat", "žirafa"]),
    ]
    for holder in range(group.size):
        view = group.with_split("vertical", holder)
        for result in results:
            fn = (lambda result=result: result) if view.should_have_labels else None
            same(view.apply_with_labels(fn), result)


@case
def the_holders_failure_reaches_all_without_its_text(group):
    holder = group.size // 2
    view = group.with_split("vertical", holder)
    for error in ValueError("label 7 is spam"), KeyError(), SystemExit(0), tw.PeerError("other"):

        def fail(error=error):
            raise error.with_traceback(None)

        with pytest.raises(type(error) if view.should_have_labels else tw.PeerError) as caught:
            view.apply_with_labels(fail)
        if not view.should_have_labels:
            assert str(caught.value) == f"rank {holder} raised {type(error).__name__}"
        assert view.apply_with_labels(lambda: "fine") == "fine"


@case
def disagreements_are_named_on_every_rank(group):
    if group.size == 1:
        return
    odd, ids = group.rank == group.size - 1, np.zeros((1, 1), np.int64)
    last = f"on rank {group.size - 1}$"
    for call, message in (
        (lambda: (group.max if odd else group.sum)(1.0), f"call: sum on .*, max {last}"),
        (lambda: group.ratio(1, 2) if odd else group.sum(np.ones(99_999)), f"ratio {last}"),
        (lambda: group.sum(np.ones(99_999 if odd else 2)), rf"shape: \[2\] .* \[99999\] {last}"),
        (lambda: group.sum(np.ones((2, 3) if odd else (3, 2))), rf"shape: .* \[2, 3\] {last}"),
        (lambda: group.max(np.ones(2, "i4" if odd else "f4")), f"dtype: float32 .* int32 {last}"),
        (lambda: group.mean(np.ones(9), tw.Rotated(4 - odd)), f"codec: .*4.* on .*3.* {last}"),
        (lambda: (group.mean if odd else group.sum)(np.ones(9)), f"call: sum .* mean {last}"),
        (lambda: group.with_split("column" if odd else "row"), f"split: row .* column {last}"),
        (lambda: group.with_split("vertical", int(odd)), f"label_rank: 0 .* 1 {last}"),
        (lambda: group.sparse_mean(ids, np.ones((1, 3 + odd))), rf"value: \[3\] .* \[4\] {last}"),
    ):
        with pytest.raises(tw.PeerError, match=message):
            call()


@case
def one_ranks_bad_argument_fails_all(group):
    bad, ids = group.rank == 0, np.zeros((1, 1), np.int64)
    for call, kind, message in (
        (lambda: group.sum("one" if bad else 1), TypeError, "dtype of x"),
        (lambda: group.sum(2**70 if bad else 1), ValueError, "x must be from"),
        (lambda: group.max(1j if bad else np.ones(99_999)), TypeError, "complex128"),
        (lambda: group.ratio(1, None if bad else 1), TypeError, "dtype of divisor"),
        (lambda: group.with_split("rows" if bad else "row"), ValueError, "row, column, vertical"),
        (lambda: group.with_split("vertical", group.size * bad), ValueError, "label_rank"),
        (lambda: group.sparse_mean(ids, np.ones(1 + bad)), ValueError, "need values of shape"),
    ):
        if not bad:
            kind, message = tw.PeerError, f"^rank 0 raised {kind.__name__}$"
        with pytest.raises(kind, match=message):
            call()


@case
def mean_with_and_without_a_codec(group):
    for shape in (0,), (3,), (70, 301):
        arrays = everyones(group, shape, np.float32)
        mean = group.mean(arrays[group.rank])
        np.testing.assert_allclose(mean, arrays.mean(0), 1e-6, strict=True)
        same_bits_everywhere(group, mean)
    mean = group.mean(arrays[group.rank], tw.Rotated(bits=4))
    # One pass through 4 bits errs by a tenth, and the mean takes two.
    assert np.linalg.norm(mean - arrays.mean(0)) < 0.15 * np.linalg.norm(arrays.mean(0))
    same_bits_everywhere(group, mean)


@case
def mean_through_low_rank_factors(group):
    arrays = everyones(group, (70, 1), np.float32) * np.arange(301, dtype=np.float32)
    mean = group.mean(arrays[group.rank], tw.LowRank(2, bits=8), seed=0, key="x")
    assert np.linalg.norm(mean - arrays.mean(0)) < 0.04 * np.linalg.norm(arrays.mean(0))
    same_bits_everywhere(group, mean)


def check_sparse_mean(group, entries):
    """`entries` has each rank's (coords, values); the reference is a dictionary."""
    sums = defaultdict(float)
    for coords, values in entries:
        for row, value in zip(coords.tolist(), values.astype(np.float64), strict=True):
            sums[tuple(row)] += value
    given_coords, given_values = entries[group.rank]
    before = given_coords.tobytes(), given_values.tobytes()
    coords, values = group.sparse_mean(given_coords, given_values)
    assert (given_coords.tobytes(), given_values.tobytes()) == before
    assert coords.dtype == given_coords.dtype
    assert values.dtype == (np.float64 if given_values.dtype.kind in "iu" else given_values.dtype)
    assert (coords.shape[1:], values.shape[1:]) == (given_coords.shape[1:], given_values.shape[1:])
    assert list(map(tuple, coords.tolist())) == sorted(sums)
    expected = np.reshape([sums[row] / group.size for row in sorted(sums)], values.shape)
    tolerance = 2 * float(ml_dtypes.finfo(values.dtype).eps)
    np.testing.assert_allclose(values.astype(np.float64), expected, tolerance)
    same_bits_everywhere(group, coords, values)


@case
def sparse_mean_of_skewed_rows(group):
    rng = np.random.default_rng(1)
    counts = rng.integers(100, 400, group.size)
    # Ranks with no rows, or no rank with any; ids whose width differs between ranks.
    for nnz in counts, counts * (np.arange(group.size) % 2), 0 * counts:
        for scales in [1] * 5, [1, 300, 70_000, 2**40, -1], [-(2**50), 1, 1, 1, 1]:
            entries = [
                (rng.zipf(1.3, (n, 1)) % 200 * scale, rng.random((n, 6), np.float32))
                for n, scale in zip(nnz, scales, strict=False)
            ]
            check_sparse_mean(group, entries)
