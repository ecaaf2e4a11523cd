"""What each operation of `tw.reduce` means, and how the call treats its arguments."""

import math
import subprocess
import sys
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

import thinwire as tw
from thinwire._kernels.dtypes import BFLOAT16, FLOATS, HALVES, INTEGERS

INF, NAN = math.inf, math.nan
BY_HAND = {
    "sum": sum,
    "prod": math.prod,
    "max": max,
    "min": min,
    "asum": lambda terms: sum(map(abs, terms)),
    "amax": lambda terms: max(map(abs, terms)),
    "amin": lambda terms: min(map(abs, terms)),
}
EXTREMES = ("max", "min", "amax", "amin")


def as_floats(x):
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return np.asarray(x).astype(np.float64)


def rows_by_hand(op, rows):
    return [NAN if any(map(math.isnan, row)) else BY_HAND[op](row) for row in rows]


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@pytest.mark.parametrize("op", BY_HAND)
def test_every_operation_in_every_dtype(op, dtype):
    low = 0 if dtype.kind == "u" else -3
    rows = np.random.default_rng(0).integers(low, 4, (5, 4)).tolist()
    if dtype in FLOATS:
        rows += [[1, NAN, 2, INF], [-INF, -NAN, 2, 0], [INF, 1, 2, 3], [-INF] * 4, [INF] * 4]
    elif op in EXTREMES:
        least, most = np.iinfo(dtype).min + (op in ("amax", "amin")), np.iinfo(dtype).max
        rows += [[least] * 4, [most] * 4, [1, most, least, 2]]
    x = np.array(rows, dtype).T.copy()
    x.flags.writeable = False
    result = tw.reduce(x, op, axis=0)
    assert result.dtype == dtype
    if dtype in FLOATS:
        np.testing.assert_array_equal(as_floats(result), rows_by_hand(op, rows))
    else:
        assert result.tolist() == rows_by_hand(op, rows)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("op", EXTREMES)
def test_extremes_order_every_half_precision_value(op, dtype):
    everything = np.arange(1 << 16, dtype=np.uint16)
    x = np.stack([everything, np.random.default_rng(0).permutation(everything)]).view(dtype)
    expected = rows_by_hand(op, as_floats(x).T.tolist())
    np.testing.assert_array_equal(as_floats(tw.reduce(x, op, axis=0)), expected)


def test_negative_zero_is_below_zero_in_either_order():
    x = np.array([[0.0, -0.0], [-0.0, 0.0]])
    assert np.signbit(tw.reduce(x, "max", axis=0)).tolist() == [False, False]
    assert np.signbit(tw.reduce(x, "min", axis=0)).tolist() == [True, True]


@pytest.mark.parametrize(
    ("dtype", "least", "most"),
    [
        (np.float32, -INF, INF),
        (BFLOAT16, -INF, INF),
        (np.int8, -128, 127),
        (np.uint64, 0, 2**64 - 1),
    ],
)
def test_no_elements_give_the_identity(dtype, least, most):
    identities = {
        "sum": 0,
        "prod": 1,
        "max": least,
        "min": most,
        "asum": 0,
        "amax": 0,
        "amin": most,
    }
    x = np.empty((0, 2), dtype)
    for op, identity in identities.items():
        assert tw.reduce(x, op).item() == identity
        assert tw.reduce(x, op, axis=0).tolist() == [identity] * 2
        assert tw.reduce(x, op, axis=1, keepdims=True).shape == (0, 1)


@pytest.mark.parametrize(
    ("terms", "op", "source", "dtype"),
    [
        ([127, 127, -128], "sum", "int8", None),
        ([255] * 300, "sum", "uint8", "int64"),
        ([65535] * 100_000, "sum", "uint16", "int64"),
        ([2**63 - 1, 2**63 - 1, -(2**63), 1], "sum", "int64", None),
        ([-(2**62)] * 2, "sum", "int64", None),
        ([2**63, 2**63 - 1], "sum", "uint64", None),
        ([-(2**31), 2**32], "prod", "int64", None),
        ([2**62] * 40 + [0], "prod", "int64", None),
        ([3] * 39, "prod", "int64", None),
        ([-128, 5], "amin", "int8", None),
        ([-128, 5], "amax", "int8", "uint8"),
        ([-(2**63), 5], "asum", "int64", "uint64"),
    ],
)
def test_an_integer_result_that_fits_is_exact(terms, op, source, dtype):
    assert tw.reduce(np.array(terms, source), op, dtype=dtype).item() == BY_HAND[op](terms)


@pytest.mark.parametrize(
    ("terms", "op", "source", "dtype"),
    [
        ([127, 1], "sum", "int8", None),
        ([-128, -1], "sum", "int8", None),
        ([2**63 - 1, 1], "sum", "int64", None),
        ([2**62] * 4, "sum", "int64", None),
        ([2**47] * 100_000, "sum", "int64", None),
        ([2**63, 2**63], "sum", "uint64", None),
        ([2**32, 2**32], "prod", "int64", None),
        ([3] * 40, "prod", "int64", None),
        ([-128, 5], "amax", "int8", None),
        ([-(2**63), 5], "asum", "int64", None),
        ([-5, 1], "sum", "int64", "uint64"),
    ],
)
def test_an_integer_result_that_does_not_fit_is_refused(terms, op, source, dtype):
    out = np.array(7, dtype or source)
    with pytest.raises(OverflowError, match=f"the {op} is about .* does not fit in {out.dtype}"):
        tw.reduce(np.array(terms, source), op, out=out)
    assert out == 7


def test_one_result_among_many_that_does_not_fit_is_refused():
    x = np.ones((4, 8), np.int8)
    x[:, 5] = 100
    with pytest.raises(OverflowError, match="about 400"):
        tw.reduce(x, "sum", axis=0)


def test_floats_are_accumulated_wider_than_the_result():
    big = np.finfo(np.float32).max
    assert tw.reduce(np.array([big, big, -big], np.float32), "sum") == big
    assert tw.reduce(np.array([big, big], np.float32), "sum") == INF
    assert tw.reduce(np.array([big, big], np.float32), "sum", dtype=float) == 2 * float(big)
    assert tw.reduce(np.ones(60_000, np.float16), "sum") == 60_000


def test_shapes_and_spellings():
    x = np.arange(24.0).reshape(2, 3, 4)
    assert type(tw.reduce(x, " Sum ")) is np.float64
    assert tw.reduce(x, "sum", keepdims=True).shape == (1, 1, 1)
    for axis in ((0, 2), [-1, 0], np.array([2, 0]), range(0, 3, 2), {0, 2}):
        assert tw.reduce(x, "sum", axis).tolist() == [60, 92, 124]
    assert tw.reduce(x, "sum", np.int64(-3), keepdims=True).shape == (1, 3, 4)
    np.testing.assert_array_equal(tw.reduce(-x, "asum", axis=()), x)
    assert tw.reduce(x.astype(">f8"), "sum") == tw.reduce(x.tolist(), "sum") == 276
    assert tw.reduce(-2.5, "asum") == 2.5


def test_out_may_be_strided_or_overlap_the_input():
    x = np.random.default_rng(0).integers(9, size=(40, 40)).astype(float)
    expected = x.sum(axis=1)
    for choose in (np.empty_like(x)[0].view, np.empty_like(x)[::-1, 3].view):
        out = choose()
        assert tw.reduce(x, "sum", axis=1, out=out) is out
        np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(tw.reduce(x, "sum", axis=1, out=x[-1]), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"op": "mean"}, ValueError, "op must be one of 'sum', .* not 'mean'"),
        ({"op": np.add}, TypeError, "op must be one of"),
        ({"op": ["sum"]}, TypeError, "op must be one of"),
        ({"x": np.ones(3, complex)}, TypeError, "dtype of x .* not complex128"),
        ({"x": np.ones(3, bool)}, TypeError, "dtype of x .* not bool"),
        ({"x": np.ma.masked_equal([1, 2], 1)}, TypeError, "masked"),
        ({"axis": 2}, ValueError, "axis 2 is out of bounds"),
        ({"axis": (0, -2)}, ValueError, r"axis \(0, -2\) names an axis twice"),
        ({"axis": 1.0}, TypeError, "axis must be .* not 1.0"),
        ({"axis": True}, TypeError, "axis must be .* not True"),
        ({"axis": ""}, TypeError, "axis must be .* not ''"),
        ({"keepdims": "no"}, TypeError, "keepdims must be"),
        ({"dtype": "int32"}, TypeError, "result dtype for float64 input .* not int32"),
        ({"out": np.empty(2)}, ValueError, r"out has shape \(2,\)"),
        ({"out": np.empty(()), "dtype": "float32"}, TypeError, "out has dtype float64"),
        ({"out": [0.0]}, TypeError, "out must be"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        tw.reduce(**{"x": np.ones((2, 3)), "op": "sum", **arguments})


def test_a_call_prepares_one_kernel_and_loads_no_torch():
    script = """
import sys, numpy, thinwire
from thinwire._kernels.cpu.arrays.reduce import along_rows, down_columns
thinwire.reduce(numpy.ones(100), "sum")
print(along_rows.cache_info().currsize, down_columns.cache_info().currsize, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 0 False\n"


def test_a_dtype_name_may_be_typed_loosely():
    assert tw.reduce(np.ones(3, np.int8), "sum", dtype=" Float32 ").dtype == np.float32


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_product_in_range_survives_partial_products_that_are_not(dtype):
    balanced = np.tile([2, 0.5], 100_000)
    rows = np.stack([balanced] * 6 + [balanced * 2, balanced / 2, np.sort(balanced)]).astype(dtype)
    rows[1:6, 7] = -1.5, 0, np.inf, np.nan, 0.25
    expected = np.array([1, -3, 0, np.inf, np.nan, 0.5, np.inf, 0, 1], np.float64)
    for result in (
        tw.reduce(rows, "prod", 1),
        tw.reduce(rows.T.copy(), "prod", 0, out=np.empty(9, dtype)),
        tw.reduce(rows.reshape(3, 3, 400, -1).swapaxes(1, 2), "prod", (3, 1), keepdims=True),
        np.array([tw.reduce(row, "prod") for row in rows]),
    ):
        np.testing.assert_array_equal(result.ravel().astype(np.float64), expected)


def test_a_zero_among_huge_integers_gives_a_float_product_of_zero():
    assert tw.reduce(np.array([2**62] * 1000 + [0]), "prod", dtype="float64") == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("repeats", [1, 64])
@pytest.mark.parametrize(("tiny", "count"), [(1.3e-32, 10), (1.1e-40, 8), (4.2e-45, 7), (3e-36, 9)])
def test_a_product_keeps_its_digits_through_subnormal_partial_products(dtype, repeats, tiny, count):
    factors = np.array([tiny] * count + [min(1.7 / tiny, 1.7e38)] * (count + (tiny < 1e-44)), dtype)
    columns, expected = np.stack([factors] * 40, 1), math.prod(map(Fraction, factors.tolist()))
    # Ones between the factors bring them all into one lane.
    spread = np.ones((len(factors), repeats), dtype)
    spread[:, 0] = factors
    for result in tw.reduce(columns, "prod", 0), tw.reduce(spread, "prod"):
        np.testing.assert_allclose(result, float(expected), rtol=20 * np.finfo(dtype).eps)


def test_a_product_may_be_subnormal_or_a_signed_zero():
    rows = np.array([[2.0**-530, -(2.0**-530)], [2.0**-600, -(2.0**-600)], [0.5, -0.0]])
    assert tw.reduce(rows, "prod", 1).tobytes() == rows.prod(1).tobytes()


@pytest.mark.parametrize("low", [0, -1.5])
def test_a_product_that_surely_vanishes_takes_no_copy(low):
    x = np.random.default_rng(0).uniform(low, 1, 200_000)
    assert tw.reduce(x, "prod") == 0  # which compiles
    tracemalloc.start()
    try:
        tw.reduce(x, "prod")
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 10
    finally:
        tracemalloc.stop()


def test_the_least_float_is_a_product_of_itself_and_of_its_roots():
    for factors in [5e-324], [2.0**-537] * 2, [0.5] * 1074:
        assert tw.reduce(np.array(factors), "prod") == 5e-324
