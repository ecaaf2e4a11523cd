"""The kernels for matrices and their factors, against the CPU's and against exact products."""

import ml_dtypes
import numpy as np
import pytest
from support.codecs import FLOATS, low_rank, normal, squared_error
from support.gpu import MARKS, assert_same_values, on_gpu

import thinwire as tw
from thinwire._kernels.devices import HOST, device_of
from thinwire._kernels.dtypes import FLOAT32, FLOAT64, working
from thinwire._kernels.layout import Blend, Layout, segment_table
from thinwire._kernels.matrices import Matrices
from thinwire.arrays.interop import as_numpy

pytestmark = MARKS

# None fills a tile, and each kernel has several programs for one of them.
SHAPES = [(37, 530), (3, 5), (21, 40)]
TALL = [(9, 7), (1030, 35), (5, 33)]
CASES = [(3, dtype) for dtype in FLOATS] + [(1, FLOAT32), (17, FLOAT32)]


def matrices_of(shapes, rank, dtype=FLOAT32):
    """With a gap before each matrix."""
    rows, end = [], 0
    for tensor, (height, width) in enumerate(shapes):
        rows.append((end + 3, height * width, tensor, 0, height * width, width))
        end += 3 + height * width
    return Matrices(Layout(segment_table(rows), dtype), rank), end


def views(buffer, matrices, field):
    """Each matrix, or one factor of each."""
    found = []
    for matrix in matrices.table:
        height = matrix["rank" if field == "right" else "rows"]
        width = matrix["rank" if field == "left" else "columns"]
        found.append(buffer[matrix[field] :][: height * width].reshape(height, width))
    return found


def factors_of(matrices):
    work = working(matrices.layout.dtype)
    return normal(matrices.left_count, work, 1), normal(matrices.right_count, work, 2)


def gpu():
    return device_of(on_gpu([0.0]))


def assert_close_product(actual, on_cpu, a, b):
    """Within the bound for any order of summation, with the CPU's zeros and non-finite values."""
    finite = np.isfinite(on_cpu)
    np.testing.assert_array_equal(actual[~finite], on_cpu[~finite])
    np.testing.assert_array_equal(actual == 0, on_cpu == 0)
    a, b, compared = a.astype(np.longdouble), b.astype(np.longdouble), finite & (on_cpu != 0)
    bound = len(b) * np.finfo(actual.dtype).eps * (abs(a) @ abs(b))
    assert compared.any()
    assert (abs(actual - a @ b) <= bound)[compared].all()


@pytest.mark.parametrize(("rank", "dtype"), [*CASES, (128, FLOAT32)], ids=str)
def test_project_rows(rank, dtype):
    matrices, length = matrices_of(SHAPES, rank, dtype)
    values, (expected, right) = normal(length, dtype), factors_of(matrices)
    carried, weights = normal(matrices.layout.count, right.dtype, 3), np.array([0.3, 0, 1])
    first = views(values, matrices, "start")[0]
    first[1], first[2, :-1], first[3, 9], first[4, 500] = -0.0, 0, np.nan, np.inf
    views(carried, matrices, "state")[0][1] = 0
    left, state = on_gpu(expected), on_gpu(carried)
    blend = Blend(on_gpu(weights), state, state)
    gpu().project_rows(on_gpu(values), blend, matrices, on_gpu(right), left)
    HOST.project_rows(values, Blend(weights, carried, carried), matrices, right, expected)
    assert_same_values(state, carried)
    assert not views(as_numpy(left), matrices, "left")[0][1].any()
    again = on_gpu(expected)
    gpu().project_rows(state, None, matrices, on_gpu(right), again)
    assert_same_values(again, as_numpy(left))
    parts = (as_numpy(left), "left"), (expected, "left"), (carried, "state"), (right, "right")
    for actual, on_cpu, a, b in zip(*(views(x, matrices, at) for x, at in parts), strict=True):
        assert_close_product(actual, on_cpu, a, b.T)


@pytest.mark.parametrize(("rank", "dtype"), [(1, FLOAT32), (3, FLOAT64), (128, FLOAT32)], ids=str)
def test_project_columns(rank, dtype):
    matrices, _ = matrices_of(TALL, rank, dtype)
    state, (left, expected) = normal(matrices.layout.count, dtype), factors_of(matrices)
    tall, weights = views(state, matrices, "state")[1], views(left, matrices, "left")[1]
    weights[5], weights[6, :-1] = -0.0, 0
    tall[5], tall[1029, 3], tall[6, 34], tall[:, 8] = 1e30, np.nan, np.inf, 0
    right, again = on_gpu(expected), on_gpu(expected)
    for out in right, again:
        gpu().project_columns(on_gpu(state), matrices, on_gpu(left), out)
    HOST.project_columns(state, matrices, left, expected)
    assert_same_values(again, as_numpy(right))
    tall[5] = 0  # a row without weights counts for nothing
    parts = (as_numpy(right), "right"), (expected, "right"), (left, "left"), (state, "state")
    for actual, on_cpu, a, b in zip(*(views(x, matrices, at) for x, at in parts), strict=True):
        assert_close_product(actual, on_cpu, a.T, b)


def assert_orthonormalised_as_on_cpu(factors, matrices, side):
    actual = gpu().orthonormalise(on_gpu(factors), matrices, side)
    assert_same_values(actual, HOST.orthonormalise(factors, matrices, side))


@pytest.mark.parametrize(
    ("shapes", "rank", "dtype"),
    [([(3, 5), (530, 515)], 5, FLOAT64), (SHAPES, 1, FLOAT32), ([(40, 35)], 33, FLOAT32)],
    ids=str,
)
def test_orthonormalise(shapes, rank, dtype):
    matrices, _ = matrices_of(shapes, rank, dtype)
    for factors, side in zip(factors_of(matrices), ("left", "right"), strict=True):
        assert_orthonormalised_as_on_cpu(factors, matrices, side)


def test_orthonormalise_at_the_largest_rank():
    matrices, _ = matrices_of([(16, 1)], 128, FLOAT64)
    left = factors_of(matrices)[0]
    # Few positions keep this quick. They have room for 16 vectors, so most are zero.
    views(left, matrices, "left")[0][:, np.arange(128) % 9 != 1] = 0
    assert_orthonormalised_as_on_cpu(left, matrices, "left")


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_orthonormalise_degenerate_vectors(dtype):
    matrices, limits = matrices_of([(1, 40)] * 7, 4, dtype)[0], np.finfo(dtype)
    right = factors_of(matrices)[1]
    zeros, dependent, extreme, ties, *spoilt = views(right, matrices, "right")
    zeros[0], zeros[2], zeros[:, 5], zeros[:, 6] = -0.0, 0, -0.0, -1e-9
    dependent[1], dependent[3] = -3 * dependent[0], dependent[0] + 1e-3 * dependent[3]
    extreme[0], extreme[1] = extreme[0].clip(-1, 1) * limits.max, extreme[1] * limits.tiny / 64
    ties[0], ties[0, 0] = np.arange(40) - 20.5, 2**15
    spoilt[0][1, 7], spoilt[1][2, 39], spoilt[2][3], spoilt[2][3, 0] = np.nan, -np.inf, 0, np.nan
    assert_orthonormalised_as_on_cpu(right, matrices, "right")


def assert_expanded_as_on_cpu(left, right, matrices, expected, subtract):
    out = on_gpu(expected)
    flags = gpu().expand(on_gpu(left), on_gpu(right), matrices, out, subtract)
    finite = HOST.expand(left, right, matrices, expected, subtract)
    assert_same_values(out, expected)
    assert HOST.all_true([flags]) == finite
    return finite


@pytest.mark.parametrize("subtract", [False, True])
@pytest.mark.parametrize(("rank", "dtype"), [*CASES, (128, FLOAT32)], ids=str)
def test_expand(rank, dtype, subtract):
    shapes = [(3, 5), (11, 260)] if rank < 128 else [(7, 9)]
    matrices, length = matrices_of(shapes, rank, dtype)
    left, right = factors_of(matrices)
    out = normal(matrices.layout.count, left.dtype) if subtract else normal(length, dtype)
    weights, limits = views(left, matrices, "left")[-1], ml_dtypes.finfo(dtype)
    weights[1], weights[2:4] = -0.0, 0
    weights[2, -1], weights[3, 0] = limits.max, limits.smallest_subnormal
    views(out, matrices, "state" if subtract else "start")[-1][1] = np.inf
    assert assert_expanded_as_on_cpu(left, right, matrices, out, subtract)
    right[-1] = np.nan
    assert not assert_expanded_as_on_cpu(left, right, matrices, out, subtract)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_packets_decode_alike_and_are_as_good_as_the_cpus(dtype):
    x = low_rank((40, 70), 2).astype(dtype)
    x[7] = 0
    packet, on_cpu = (
        tw.encode(on_gpu(x), tw.LowRank(2), 1, key="x"),
        tw.encode(x, tw.LowRank(2), 1, key="x"),
    )
    assert packet.nbytes == on_cpu.nbytes
    decoded = tw.decode(bytes(packet))
    assert_same_values(tw.decode(packet), decoded)
    assert_same_values(tw.decode(bytes(on_cpu), out=on_gpu(x)), tw.decode(on_cpu))
    assert not decoded[7].any()
    assert squared_error(decoded, x) < 1.5 * squared_error(tw.decode(on_cpu), x)


@pytest.mark.parametrize(("size", "dtype"), [(2, "float32"), (3, "bfloat16")])
def test_ranks_on_different_paths_agree_on_a_mean(size, dtype):
    def means(group, first_place):
        codec, place = tw.LowRank(2), first_place if group.rank == 0 else np.array
        found = []
        for step in range(2):
            x = low_rank((40, 33), 2) + normal((40, 33), seed=10 * step + group.rank) / 10
            x[7] = 0
            found.append(as_numpy(group.mean(place(x.astype(dtype)), codec, seed=step, key="x")))
        return np.stack(found)

    exact, on_cpus = low_rank((40, 33), 2), tw.run_local(lambda group: means(group, np.array), size)
    exact[7] = 0
    first, *others = tw.run_local(lambda group: means(group, on_gpu), size)
    for mean in others:
        assert_same_values(mean, first)
    assert not first[:, 7].any()
    assert squared_error(first[1], exact) < 1.5 * squared_error(on_cpus[0][1], exact)
