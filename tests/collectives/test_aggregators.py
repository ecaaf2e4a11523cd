import math

import numpy as np
import pytest
import torch
from support.traffic import bytes_sent

import thinwire as tw


@pytest.mark.parametrize("n", [3, 20_000])
@pytest.mark.parametrize(
    ("addends", "total"),
    [
        (np.float16([60_000, 60_000, -60_000]), np.float16(60_000)),
        (np.float32([2**24, 1, 1]), np.float32(2**24 + 2)),
        (np.uint8([200, 200, 200]), np.int64(600)),
        (np.int64([2**60, 1, 2]), np.int64(2**60 + 3)),
        (np.complex64([1j, 2, 3j]), np.complex64(2 + 4j)),
    ],
)
def test_sums_are_accumulated_widely(n, addends, total):
    for result in tw.run_local(lambda group: group.sum(np.full(n, addends[group.rank])), 3):
        np.testing.assert_array_equal(result, np.full(n, total), strict=True)


@pytest.mark.parametrize("n", [3, 300, 20_000])
@pytest.mark.parametrize(
    ("dtype", "edge"), [("i8", 2**63 - 1), ("i8", -(2**63)), ("u8", 2**64 - 1)]
)
def test_an_integer_sum_is_exact_or_raises_on_every_rank(n, dtype, edge):
    def run(group):
        x, outward = np.zeros(n, dtype), 1 if edge > 0 else -1
        x[-1] = [edge - outward, outward, 0][group.rank]
        total = group.sum(x)[-1]
        x[-1] = [edge - outward, outward, outward][group.rank]
        with pytest.raises(OverflowError, match=f"does not fit in {np.dtype(dtype)}"):
            group.sum(x)
        return total, group.sum(1)

    assert tw.run_local(run, 3) == [(edge, 3)] * 3


@pytest.mark.parametrize("n", [3, 20_000])
@pytest.mark.filterwarnings("error")
def test_infinities_and_nan_reach_all_ranks(n):
    def run(group):
        with np.errstate(all="raise"):
            x = np.full(n, [np.inf, -np.inf, 1][group.rank], np.float32)
            return group.sum(x), group.max(x * np.float32("nan") if group.rank == 2 else x)

    assert np.isnan(tw.run_local(run, 3)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_tensors_give_tensors(dtype):
    def run(group):
        x = torch.full((2, 3), group.rank + 1.0, dtype=dtype, requires_grad=True).T
        return group.sum(x), group.max(x), group.ratio(x, 2), group.ratio(x[0, 0], 0)

    for total, largest, ratio, undefined in tw.run_local(run, 3):
        torch.testing.assert_close(total, torch.full((3, 2), 6, dtype=dtype))
        torch.testing.assert_close(largest, torch.full((3, 2), 3, dtype=dtype))
        torch.testing.assert_close(ratio, torch.ones(3, 2, dtype=torch.float64))
        assert undefined.shape == ()
        assert math.isnan(undefined)


@pytest.mark.parametrize("ranks", [2, 5, 32])
def test_a_large_sum_sends_under_two_arrays_per_rank(ranks):
    x = np.ones(1 << 17, np.float32)
    assert max(bytes_sent(lambda group: group.sum(x), ranks).totals) < 2 * x.nbytes


def test_small_calls_take_one_round():
    def run(group):
        group.sum(np.ones(32))
        group.max(1.0)
        group.ratio(1, 2)

    assert bytes_sent(run, 4).rounds == [3] * 4


@pytest.mark.parametrize("split", ["column", " Vertical "])
def test_column_splits_aggregate_without_traffic(split):
    def run(group):
        view = group.with_split(split)
        return group.rank or (view.sum(2), view.max(3), view.ratio(1, 2))

    assert tw.run_local(run, 2) == [(2, 3, 0.5), 1]
