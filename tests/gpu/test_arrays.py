"""Integer reductions and coordinates in PyTorch's operations, against the CPU path."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from support.codecs import normal
from support.gpu import MARKS, PLACE, assert_same_values, on_gpu

import thinwire as tw
from thinwire.arrays import interop

pytestmark = MARKS


def outcome(function, *arguments):
    try:
        result = function(*arguments)
    except (OverflowError, TypeError, ValueError) as error:
        return repr(error)
    return result if isinstance(result, tuple) else (result,)


def assert_as_on_cpu(function, *arguments):
    """The same arrays or the same error, with no tensor copied to the host."""
    expected = outcome(function, *arguments)
    moved = [on_gpu(each) if isinstance(each, np.ndarray) else each for each in arguments]
    with mock.patch.object(interop, "to_numpy", side_effect=AssertionError("left the device")):
        actual = outcome(function, *moved)
    if isinstance(expected, str):
        assert actual == expected
    else:
        for tensor, array in zip(actual, expected, strict=True):
            assert tensor.device.type == PLACE
            assert_same_values(tensor, np.asarray(array))


@pytest.mark.parametrize("dtype", ["i1", "u2", "i8", "u8"])
@pytest.mark.parametrize("op", ["sum", "prod", "max", "min", "asum", "amax", "amin"])
def test_integer_reductions_are_exact_or_overflow(op, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[3, 2, 5], [high, 1, 0], [high - 1, 1, 1], [low, low, low], [high, high, low], [low]]
    for row, result in itertools.product(rows, ["i1", "u4", "i8", "u8"]):
        exact = {"sum": sum, "pro": np.prod, "max": max, "min": min}[op.lstrip("a")[:3]](
            np.array([abs(x) if op[0] == "a" else x for x in row], object)
        )
        arguments = (on_gpu(np.array(row, dtype)), op, None, False, result)
        if np.iinfo(result).min <= exact <= np.iinfo(result).max:
            assert tw.reduce(*arguments).item() == exact
        else:
            with pytest.raises(OverflowError, match=f"the {op} is about"):
                tw.reduce(*arguments)


def test_reductions_along_axes_and_into_outputs():
    x = np.arange(-12, 12).reshape(2, 3, 4)
    for arguments in ("prod", (0, 2), True), ("sum", ()), ("amax", 1, False, "f4"), ("mean",):
        assert_as_on_cpu(tw.reduce, x, *arguments)
    assert_as_on_cpu(tw.reduce, x << 59, "sum", 2)
    assert_as_on_cpu(tw.reduce, x > 0, "sum")
    for out in on_gpu(np.zeros((4, 2), "i2")).T, np.zeros((2, 4), "i2"):
        assert tw.reduce(on_gpu(x), "sum", 1, out=out) is out
        with pytest.raises(OverflowError):
            tw.reduce(on_gpu(x << 20), "sum", 1, out=out)
        assert out.tolist() == x.sum(1).tolist()


@pytest.mark.parametrize("function", [tw.sparse.sort, tw.sparse.coalesce])
def test_entries(function):
    coords = np.random.default_rng(0).integers(-2, 2, (90, 3)) << [0, 62, 5]
    counts = np.arange(90, dtype="u2")
    for values in normal((90, 2)), normal(90) > 1, counts * 90, counts * 700:  # the last overflow
        assert_as_on_cpu(function, coords, values)
    for odd in coords[:0], coords[:, :0], coords[:, 0], coords[:, :1].astype("u2"), coords * 1.0:
        assert_as_on_cpu(function, odd, normal(len(odd)))
    assert_as_on_cpu(function, coords, normal(89))


def test_gradients_flow_through_entries():
    values = on_gpu(normal(3)).requires_grad_()
    sums = tw.sparse.coalesce(on_gpu([[5], [2], [5]]), values)[1]
    sums.backward(on_gpu(np.array([1, 2], "f4")))
    assert values.grad.tolist() == [2, 1, 2]


def test_coordinates_and_values_of_different_kinds():
    coords, values = np.array([[2**63], [2], [2**63]], "u8"), normal(3)
    for given in (on_gpu(coords), on_gpu(values)), (on_gpu(coords >> 1).long(), values):
        ordered, sums = tw.sparse.coalesce(*given)
        assert (len(ordered), torch.is_tensor(sums)) == (2, torch.is_tensor(given[1]))
        assert sums.tolist() == [values[1], values[0] + values[2]]


LAYOUTS = [((4, 1, 5), None), ((4, 1, 5), (2, 0, 9)), ((4, 0, 5), None), ((2**40, 2, 5), None)]


@pytest.mark.parametrize(("shape", "strides"), LAYOUTS)
def test_raveling(shape, strides):
    coords = np.array([[3, 0, 4], [0, 0, 1], [2, 0, 5], [-1, 7, -(2**63)]])
    for mode, count in itertools.product(["raise", "clip", "wrap"], [0, 2, 4]):
        assert_as_on_cpu(tw.sparse.ravel, coords[:count], shape, strides, mode)
    assert_as_on_cpu(tw.sparse.ravel, coords[:, :2], shape)
    for flat in [], 9, [[0, 2], [11, 15]], [0, 1, 8], [4, 20, 45], [0, -1], [2**63 - 1]:
        assert_as_on_cpu(tw.sparse.unravel, np.array(flat, "i8"), shape, strides)
