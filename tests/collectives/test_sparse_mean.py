import ml_dtypes
import numpy as np
import pytest
import torch
from support.group_cases import check_sparse_mean
from support.traffic import bytes_sent

import thinwire as tw


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("coords_dtype", "columns", "dtype", "value_shape"),
    [
        (np.int32, 3, np.float64, ()),
        (np.uint64, 1, np.int8, (2, 2)),
        (np.int64, 1, ml_dtypes.bfloat16, (4,)),
        (np.int64, 1, np.float32, (0,)),
    ],
)
def test_other_dtypes_and_shapes(ranks, coords_dtype, columns, dtype, value_shape):
    rng = np.random.default_rng(0)
    coords = rng.integers(-3, 3, (ranks, 200, columns)).astype(coords_dtype)
    values = rng.uniform(0, 100, (ranks, 200, *value_shape)).astype(dtype)
    tw.run_local(lambda g: check_sparse_mean(g, list(zip(coords, values, strict=True))), ranks)


@pytest.mark.parametrize("ranks", [2, 3, 7])
@pytest.mark.parametrize(
    "value", [np.float16(65_504), np.float16(6e-8), np.float32(2.0**127), np.float32("inf")]
)
def test_the_mean_of_equal_values_is_that_value(ranks, value):
    for _, mean in tw.run_local(lambda group: group.sparse_mean([[5]], [[value] * 2]), ranks):
        np.testing.assert_array_equal(mean, [[value] * 2], strict=True)


def test_tensors_give_tensors():
    def run(group):
        return group.sparse_mean(torch.tensor([[9], [group.rank], [9]]), torch.ones(3, 2))

    for coords, values in tw.run_local(run, 2):
        assert torch.equal(coords, torch.tensor([[0], [1], [9]]))
        assert torch.equal(values, torch.tensor([[0.5, 0.5], [0.5, 0.5], [2, 2]]))


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_skewed_ids_overload_no_rank(ranks):
    # Every id is a multiple of the number of ranks, and a few ids make up most entries.
    ids = np.random.default_rng(0).zipf(1.2, (ranks, 20_000, 1)) % 100_000 * ranks
    values = np.ones((20_000, 16), np.float32)
    sent = bytes_sent(lambda group: group.sparse_mean(ids[group.rank], values), ranks).totals
    _, holders = np.unique(np.concatenate(list(map(np.unique, ids))), return_counts=True)
    # Each row travels to its owner, and on to the other ranks but a sole holder.
    rows = (holders + ranks - (holders == 1)).sum() * (ranks - 1) / ranks**2
    assert max(sent) < 1.08 * rows * (4 + values[0].nbytes)


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_a_codec_compresses_the_values(ranks):
    rng = np.random.default_rng(0)
    ids = [rng.zipf(1.2, (3000 * min(rank, 1), 1)) for rank in range(ranks)]  # rank 0 has none
    rows = [rng.standard_normal((len(each), 64), np.float32) for each in ids]

    def mean(codec):
        return lambda group: group.sparse_mean(ids[group.rank], rows[group.rank], codec, seed=1)

    exact_ids, exact = tw.run_local(mean(None), ranks)[0]
    results = tw.run_local(mean("rotated:bits=4"), ranks)
    for coords, values in results:
        np.testing.assert_array_equal(coords, exact_ids)
        np.testing.assert_array_equal(values, results[0][1])
    assert 0.005 < np.square(values - exact).sum() / np.square(exact).sum() < 0.025
    plain, compressed = (sum(bytes_sent(mean(c), ranks).totals) for c in (None, "rotated:bits=4"))
    assert compressed < plain / 4
    with pytest.raises(ValueError, match="it has state"):
        tw.run_local(mean("onebit:ef=vanilla"), ranks)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("codec", "value"), [(tw.Cast("float16"), 2**-24), (tw.OneBit(scaled=False), 1)], ids=str
)
def test_values_that_a_codec_keeps_are_their_own_mean(ranks, codec, value):
    row = np.float32([[value, -value]])
    for _, mean in tw.run_local(lambda group: group.sparse_mean([[5]], row, codec), ranks):
        np.testing.assert_array_equal(mean, row, strict=True)
