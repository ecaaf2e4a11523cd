"""`LowRank` in packets, and its kernels against NumPy."""

import numpy as np
import pytest
from support.codecs import FLOATS, low_rank, normal, round_trip, squared_error

import thinwire as tw
from thinwire._kernels.devices import HOST
from thinwire._kernels.dtypes import FLOAT32
from thinwire._kernels.layout import Blend, Layout, segment_table
from thinwire._kernels.matrices import Matrices

SHAPES = [(5, 3), (70, 64), (33, 1100), (900, 37), (2100, 130)]


def matrices_of(shapes, rank):
    starts = np.cumsum([0] + [rows * columns + 7 for rows, columns in shapes])
    rows = [(starts[i], m * n, i, 0, m * n, n) for i, (m, n) in enumerate(shapes)]
    return Matrices(Layout(segment_table(rows), FLOAT32), rank), starts[-1]


def parts(buffer, matrices, field):
    for each in matrices.table:
        rows = each["rank" if field == "right" else "rows"]
        columns = each["rank" if field == "left" else "columns"]
        yield buffer[each[field] :][: rows * columns].reshape(rows, columns)


@pytest.mark.parametrize("rank", [1, 3, 22, 128])
def test_products_equal_numpys(rank):
    matrices, length = matrices_of(SHAPES, rank)
    values, carried = normal(length), normal(matrices.layout.count, seed=1)
    for matrix in *parts(values, matrices, "start"), *parts(carried, matrices, "state"):
        matrix[2::3] = matrix[7:30] = matrix[4::5, :-1] = 0
    blend = Blend(np.full(len(SHAPES), 0.5), carried, np.empty_like(carried))
    right, left = normal(matrices.right_count, seed=2), normal(matrices.left_count)
    back, out = np.empty_like(right), np.full(length, 77, np.float32)
    HOST.project_rows(values, blend, matrices, right, left)
    HOST.project_columns(blend.result, matrices, left, back)
    rest = blend.result.copy()
    assert HOST.expand(left, right, matrices, out, subtract=False)
    assert HOST.expand(left, right, matrices, rest, subtract=True)

    assert (out == 77).sum() == 7 * len(SHAPES)
    fields = "start", "state", "right", "left", "right", "start", "state"
    buffers = values, carried, right, left, back, out, rest
    for x, old, r, *results in zip(*map(parts, buffers, [matrices] * 7, fields), strict=True):
        m = x + 0.5 * old.astype(float)
        projected = m @ r.T
        expected = projected, projected.T @ m, projected @ r, m - projected @ r
        for result, exact in zip(results, expected, strict=True):
            assert squared_error(result, exact) < 1e-11


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("side", ["left", "right"])
def test_orthonormal_vectors_span_the_factor_and_dependent_ones_become_zero(side, scale):
    matrices, _ = matrices_of(SHAPES[1:], 5)
    factors = normal(getattr(matrices, f"{side}_count")) * np.float32(scale)

    def vectors(buffer):
        return [each if side == "right" else each.T for each in parts(buffer, matrices, side)]

    for given in vectors(factors):
        given[1], given[3] = 0, 3 * given[0] - given[2]
        given[4] *= 1e-6
    results = vectors(HOST.orthonormalise(factors, matrices, side))
    for given, basis in zip(vectors(factors), results, strict=True):
        np.testing.assert_allclose(basis @ basis.T, np.diag([1, 0, 1, 0, 1]), atol=1e-5)
        assert squared_error(given[4] @ basis.T @ basis, given[4]) < 1e-8


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_matrix_of_low_rank_survives_in_few_bytes(dtype):
    x = low_rank((300, 203), 3).astype(dtype)
    x[5] = 0
    packet = tw.encode(x, tw.LowRank(4, bits=8), seed=0, key="x")
    decoded = tw.decode(bytes(packet))
    assert packet.nbytes < 2500
    assert squared_error(decoded, x) < 3e-4
    assert not decoded[5].any()


def test_the_error_is_near_that_of_the_best_approximation():
    x = low_rank((200, 150), 4) + normal((200, 150), seed=9) / 2
    singular = np.linalg.svd(x, compute_uv=False) ** 2
    best = singular[4:].sum() / singular.sum()
    assert best < squared_error(round_trip(x, tw.LowRank(4, bits=8)), x) < 1.1 * best


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_output_plus_residual_equals_input(dtype):
    codec, owed = tw.LowRank(2), 0
    for step in range(4):
        x = normal((40, 50), dtype, seed=step)
        owed = owed + x.astype(float) - tw.decode(tw.encode(x, codec, step, key="x")).astype(float)
        np.testing.assert_allclose(codec.residual("x"), owed.ravel(), atol=1e-5)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_step_that_is_not_finite_shows_and_is_forgotten(bad):
    codec, x = tw.LowRank(2), normal((40, 50))
    tw.encode(x, codec, key="x")
    before = codec.residual("x")
    x[7, 7] = bad
    assert not np.isfinite(tw.decode(tw.encode(x, codec, key="x"))).all()
    assert (codec.residual("x") == before).all()


def test_zeros_stay_zero():
    assert not round_trip(np.zeros((40, 50), np.float32), tw.LowRank(2)).any()


def test_spellings_and_refusals():
    codec = tw.LowRank(3, bits=5)
    for spec in str(codec), repr(codec), "PowerSGD: 3, bits = 5":
        assert isinstance(tw.codec(spec), tw.LowRank)
        assert tw.codec(spec) == codec
    for rank in 0, 129, 1.5:
        with pytest.raises(ValueError, match="rank must be a whole number from 1 to 128"):
            tw.LowRank(rank)
    for wrap in tw.ErrorFeedback, tw.Nesterov:
        with pytest.raises(ValueError, match="has its own feedback"):
            wrap(codec)
