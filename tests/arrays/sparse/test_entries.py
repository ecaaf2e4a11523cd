import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.threads import threads

from thinwire.sparse import coalesce, sort

LOW, HIGH = -(2**63), 2**63 - 1


def assert_entries(actual, expected):
    for mine, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(mine, theirs, strict=True)


def check_against_python(coords, values):
    """Compare both routines with a sort of tuples and a dictionary of Python sums."""
    rows = list(map(tuple, coords.tolist()))
    order = sorted(range(len(rows)), key=rows.__getitem__)
    assert_entries(sort(coords, values), (coords[order], values[order]))
    exact = {"f": np.float64, "c": np.complex128}.get(values.dtype.kind, values.dtype)
    firsts, sums = {}, {}
    for index in order:
        row, addend = rows[index], values[index, ...].astype(exact)
        firsts.setdefault(row, index)
        sums[row] = np.add(sums[row], addend) if row in sums else addend
    merged = np.array([*sums.values()], exact).reshape(len(sums), *values.shape[1:])
    expected = coords[[*firsts.values()]], merged.astype(values.dtype)
    assert_entries(coalesce(coords, values), expected)


def check_against_lexsort(coords, values):
    """The same for large inputs, with values that are small whole numbers."""
    order = np.lexsort(coords.T[::-1])
    rows, addends = coords[order], values[order]
    assert_entries(sort(coords, values), (rows, addends))
    starts = np.flatnonzero([True, *(rows[1:] != rows[:-1]).any(axis=1)])
    assert_entries(coalesce(coords, values), (rows[starts], np.add.reduceat(addends, starts)))


@settings(max_examples=250)
@given(
    choices=st.lists(
        st.lists(st.integers(-3, 3) | st.integers(LOW, HIGH), min_size=1, max_size=6),
        min_size=3,
        max_size=3,
    ),
    nnz=st.integers(0, 30) | st.integers(0, 700),
    tail=st.sampled_from([(), (1,), (0,), (3,), (2, 20)]),
    seed=st.integers(0, 99),
)
def test_any_coordinates_with_any_shape_of_values(choices, nnz, tail, seed):
    rng = np.random.default_rng(seed)
    coords = np.stack([rng.choice(np.int64(each), nnz) for each in choices], axis=1)
    check_against_python(coords, rng.standard_normal((nnz, *tail), np.float32))


def with_outlier(rng, n, outlier):
    coords = rng.integers(0, 100, (n, 3))
    coords[n // 2 + 1, 0] = outlier  # in no sample
    return coords


def with_late_row(n, row):
    coords = np.arange(n)[:, None] // (1000, 10, 3)
    coords[row, 2] -= 9  # in no sample
    return coords


def close_among_far(rng, n):
    """A bucket of these spans so many bits that its keys differ only in those it first ignores."""
    return (1 << rng.integers(0, 63, n)) + rng.integers(0, 50, n)


DISTRIBUTIONS = {
    "dense": lambda rng, n: rng.integers(-9, 9, (n, 3)),
    "32 bits": lambda rng, n: rng.integers(0, (2**10, 2**11, 2**11), (n, 3)),
    "64 bits": lambda rng, n: rng.integers(0, (2**21, 2**21, 2**22), (n, 3)),
    "65 bits": lambda rng, n: rng.integers(0, 2, (n, 3)) * (2**31, 2**31, 1),
    "192 bits": lambda rng, n: rng.integers(LOW, HIGH, (n, 3)),
    "hashed, short ties": lambda rng, n: rng.choice(rng.integers(LOW, HIGH, n // 20), (n, 3)),
    "hashed, nested ties": lambda rng, n: rng.choice(rng.integers(LOW, HIGH, 15), (n, 3)),
    "skewed": lambda rng, n: rng.zipf(1.2, (n, 3)) % 2**20,
    "clustered at every scale": lambda rng, n: (1 << rng.integers(0, 63, (n, 3))) * (0, 0, 1) + 1,
    "mostly the largest key": lambda rng, n: rng.choice([LOW, *[HIGH] * 9], (n, 3)) * (0, 1, 0),
    "high outlier": lambda rng, n: with_outlier(rng, n, 2**45),
    "low outlier": lambda rng, n: with_outlier(rng, n, LOW),
    "all equal": lambda rng, n: np.full((n, 3), -7),
    "ascending": lambda rng, n: np.arange(n)[:, None] // (1000, 10, 3),
    "ascending but for one row": lambda rng, n: with_late_row(n, n // 2 + 1),
    "ascending but for the last": lambda rng, n: with_late_row(n, n - 1),
    "close keys among far ones": lambda rng, n: close_among_far(rng, n)[:, None] * (0, 0, 1),
    "descending": lambda rng, n: np.arange(n, 0, -1)[:, None] // (1000, 10, 3),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("nnz", "count", "tail"), [(9001, 1, ()), (70_001, 3, ()), (70_001, 2, (2,))]
)
def test_large_inputs(name, nnz, count, tail):
    rng = np.random.default_rng(0)
    coords = DISTRIBUTIONS[name](rng, nnz)
    with threads(count):
        check_against_lexsort(coords, rng.integers(0, 200, (nnz, *tail)).astype(np.float32))


def test_a_coordinate_that_would_wrap_into_the_sampled_range():
    coords = np.zeros((5000, 3), np.int64)
    coords[:, 2] = np.random.default_rng(0).integers(2**61 + 2**60, HIGH, len(coords))
    coords[1, 2] = LOW
    check_against_lexsort(coords, np.arange(len(coords), dtype=np.float32))


@pytest.mark.parametrize(
    ("dtype", "rank"), [("i8", 0), ("i1", 9), ("u1", 1), ("i2", 2), ("i4", 2), ("u8", 1)]
)
def test_other_dtypes_and_ranks_of_coordinates(dtype, rank):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    choices = np.array([limits.min, limits.min + 1, limits.max // 2 + 1, limits.max], dtype)
    check_against_python(rng.choice(choices, (300, rank)), rng.random(300, np.float32))


@pytest.mark.parametrize("dtype", ["f2", "f8", "i1", "u8", "bool", "c8", ">f4"])
def test_other_dtypes_of_values(dtype):
    rng = np.random.default_rng(0)
    coords, values = rng.integers(0, 4, (200, 3)), rng.integers(0, 9, 200) // 7 * 20
    values = (values * (1 + 2j) if dtype == "c8" else values).astype(dtype)
    native = values.astype(values.dtype.newbyteorder("="))
    check_against_python(coords, native)
    assert_entries(coalesce(coords, values), coalesce(coords, native))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "i8", "u8"])
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_an_integer_sum_is_exact_or_raises(dtype, kind):
    coords, limits = np.int64([[7, 0, 0], [2, 0, 0], [7, 0, 0]]), np.iinfo(dtype)
    for edge, outward in [(limits.max, 1), (limits.min, -1)][: 1 + (limits.min < 0)]:
        fitting = kind(np.array([edge - outward, edge, outward], dtype))
        assert coalesce(coords, fitting)[1].tolist() == [edge, edge]
        with pytest.raises(OverflowError, match=f"does not fit in {np.dtype(dtype)}"):
            coalesce(coords, kind(np.array([edge, 0, outward], dtype)))


def test_rows_of_booleans_are_or_ed():
    rows = np.array([[True, False, False], [False, False, True], [True, True, False]])
    sums = coalesce(np.array([[4], [1], [4]]), rows)[1]
    assert sums.tolist() == [[False, False, True], [True, True, False]]


def test_any_strides_are_read_and_left_alone():
    rng = np.random.default_rng(0)
    coords, values = rng.integers(0, 3, (3, 200)), rng.random((2100, 200), np.float32)
    coords.flags.writeable = values.flags.writeable = False
    for scale in (1, 2**61):
        for view in (values[0, ::-1], values.T, np.broadcast_to(values[0, :5], (200, 5))):
            check_against_python((coords * scale).T[::-1], view)


@pytest.mark.parametrize("nnz", [0, 1, 5])
def test_results_never_share_memory_with_inputs(nnz):
    coords, values = np.arange(nnz * 3).reshape(nnz, 3), np.ones(nnz, np.float32)
    for result in (*sort(coords, values), *coalesce(coords, values)):
        assert not any(result is x or np.shares_memory(result, x) for x in (coords, values))


@pytest.mark.parametrize("tail", [(), (3,)])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_sums_are_wider_than_their_dtype(dtype, tail):
    largest, small = ml_dtypes.finfo(dtype).max, ml_dtypes.finfo(dtype).eps / 4
    addends = np.array([largest, largest, -largest, 1, *[small] * 4096], dtype)
    coords = np.int64([[0] * 3] * 3 + [[1] * 3] * 4097)
    _, sums = coalesce(coords, np.tile(addends, (*tail, 1)).T.copy())
    assert sums.dtype == dtype
    assert (np.array([largest, 1 + 4096 * float(small)], dtype) == sums.T).all()


@pytest.mark.parametrize("tail", [(), (2,)])
def test_special_floats_stay_in_their_own_entries(tail):
    addends = np.float32([np.nan, 1, np.inf, -np.inf, -0.0, 2, -2, np.inf])
    coords = np.int64([0, 0, 1, 1, 2, 3, 3, 4])[:, None].repeat(3, axis=1)
    sums = coalesce(coords, np.tile(addends, (*tail, 1)).T.copy())[1].reshape(5, -1)[:, -1]
    np.testing.assert_array_equal(sums, [np.nan, np.nan, 0, 0, np.inf])
    assert np.signbit(sums[2:]).tolist() == [True, False, False]


@pytest.mark.parametrize("tail", [(), (5,)])
def test_sums_have_the_same_bits_at_any_thread_count(tail):
    rng = np.random.default_rng(0)
    coords, values = rng.zipf(2, (300_000, 3)) % 99, rng.standard_normal((300_000, *tail))
    with threads(1):
        expected = coalesce(coords, values)
    for count in (2, 7):
        with threads(count):
            assert_entries(coalesce(coords, values), expected)


@pytest.mark.parametrize("name", ["dense", "64 bits", "high outlier", "hashed, nested ties"])
@pytest.mark.parametrize("routine", [sort, coalesce])
def test_scratch_space_is_within_twice_the_input(routine, name):
    coords = DISTRIBUTIONS[name](np.random.default_rng(0), 100_000)
    values = np.ones(len(coords), np.float32)
    routine(coords, values)  # compiling takes memory too
    tracemalloc.start()
    result = routine(coords, values)
    scratch = tracemalloc.get_traced_memory()[1] - sum(each.nbytes for each in result)
    tracemalloc.stop()
    assert scratch <= 2 * (coords.nbytes + values.nbytes)


def test_tensors_agree_with_pytorch():
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(4, (3, 100), generator=generator)
    values = torch.randint(9, (100, 3), generator=generator).bfloat16()
    expected = torch.sparse_coo_tensor(indices, values, check_invariants=True).coalesce()
    torch.testing.assert_close(
        coalesce(indices.T, values), (expected.indices().T, expected.values())
    )
    assert [type(x) for x in sort(indices.T.numpy(), values)] == [np.ndarray, torch.Tensor]


@pytest.mark.parametrize("nnz", [0, 30])
@pytest.mark.parametrize("routine", [sort, coalesce])
def test_gradients_flow_through_values(routine, nnz):
    generator = torch.Generator().manual_seed(0)
    coords = torch.randint(2, (nnz, 3), generator=generator)
    values = torch.rand(nnz, 2, generator=generator, requires_grad=True)
    result = routine(coords, values)
    torch.testing.assert_close(result, routine(coords, values.detach()), rtol=0, atol=0)
    (result[1] * result[0][:, :2]).sum().backward()
    torch.testing.assert_close(values.grad, coords[:, :2].float())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("routine", [sort, coalesce])
def test_results_stay_on_the_device(routine, dtype):
    coords, values = torch.randint(3, (500, 3)), torch.randint(99, (500, 4)).to(dtype)
    expected = [each.cuda() for each in routine(coords, values)]
    torch.testing.assert_close([*routine(coords.cuda(), values.cuda())], expected, rtol=0, atol=0)


@pytest.mark.parametrize("routine", [sort, coalesce])
@pytest.mark.parametrize(
    ("coords", "values", "error", "message"),
    [
        ([[0.5]], [1], TypeError, "dtype of coords .* not float64"),
        ([[0]], ["a"], TypeError, "dtype of values .* not <U1"),
        ([0, 1], [1, 2], ValueError, r"\(nnz, rank\), not \(2,\); pass ids\[:, None\]"),
        ([[0, 1]], [1, 2], ValueError, r"values of shape \(1, ...\), not \(2,\)"),
        ([[0]], 1, ValueError, r"values of shape \(1, ...\), not \(\)"),
    ],
)
def test_bad_arguments_are_named(routine, coords, values, error, message):
    with pytest.raises(error, match=message):
        routine(coords, values)


def test_every_spelling_of_the_module_works_without_torch():
    script = (
        "import sys, thinwire as tw; attribute = tw.sparse; import thinwire.sparse;"
        "from thinwire.sparse import sort; assert attribute.sort is sort is thinwire.sparse.sort;"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
