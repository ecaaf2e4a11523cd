import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.threads import threads

from thinwire.sparse import ravel, unravel

TOP = 2**63 - 1
CONFINE = {"clip": lambda at, n: min(max(at, 0), n - 1), "wrap": lambda at, n: at % n}
quickly = settings(max_examples=150)


@st.composite
def layouts(draw):
    """A rank-3 shape of up to 2**63 - 1 elements, with its strides in any order of the axes."""
    shape, strides, size = [0] * 3, [0] * 3, 1
    for axis in draw(st.permutations(range(3))):
        room = TOP // size
        shape[axis] = draw(st.integers(1, min(room, 5)) | st.integers(1, room) | st.just(room))
        strides[axis] = size
        size *= shape[axis]
    return shape, strides


def plain_ravel(rows, strides):
    return [sum(at * stride for at, stride in zip(row, strides, strict=True)) for row in rows]


@quickly
@given(layouts(), st.data())
def test_ravel_is_exact_and_unravel_inverts_it(layout, data):
    shape, strides = layout
    rows = data.draw(st.lists(st.tuples(*(st.integers(0, n - 1) for n in shape)), max_size=20))
    coords = np.array([*rows, [n - 1 for n in shape]])
    flat = ravel(coords, shape, strides)
    assert flat.tolist() == plain_ravel(coords.tolist(), strides)
    np.testing.assert_array_equal(unravel(flat, shape, strides), coords, strict=True)


@pytest.mark.parametrize("mode", CONFINE)
@pytest.mark.parametrize("dtype", ["int64", "uint64", "int8"])
@quickly
@given(layouts(), st.data())
def test_every_coordinate_obeys_the_mode(mode, dtype, layout, data):
    shape, strides = layout
    anything = st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max)
    rows = data.draw(st.lists(st.tuples(anything, anything, anything), min_size=1, max_size=5))
    confined = [map(CONFINE[mode], row, shape) for row in rows]
    flat = ravel(np.array(rows, dtype), shape, strides, mode)
    assert flat.tolist() == plain_ravel(confined, strides)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u1", "u2", "u4", "u8"])
def test_every_dtype_is_exact_up_to_its_limit(dtype):
    top = min(np.iinfo(dtype).max, TOP - 1)
    stride = TOP // top
    assert ravel(np.array([[top]], dtype), top + 1, stride).tolist() == [top * stride]
    coords = unravel(np.array([top, 0], dtype), (TOP // 7, 7))
    assert coords.dtype == np.int64
    assert coords.tolist() == [list(divmod(top, 7)), [0, 0]]


@pytest.mark.parametrize("shape", [(), (5,), (1, 4), (3, 1), (2, 1, 3), (2,) * 11])
def test_the_default_order_is_c(shape):
    rows = list(itertools.product(*map(range, shape)))
    coords, flat = np.array(rows, np.int64).reshape(len(rows), len(shape)), np.arange(len(rows))
    np.testing.assert_array_equal(ravel(coords, shape), flat, strict=True)
    np.testing.assert_array_equal(unravel(flat, shape), coords, strict=True)


def test_the_stride_of_a_single_element_axis_does_not_matter():
    for stride in (0, 1, -3, 2**70):
        assert unravel([2], (1, 4), (stride, 1)).tolist() == [[0, 2]]
        assert ravel([[0, 2]], (1, 4), (stride, 1)).tolist() == [2]


def test_unravel_accepts_exactly_the_indices_of_elements():
    shape, strides = (3, 2), (2, 9)
    elements = {2 * i + 9 * j: [i, j] for i in range(3) for j in range(2)}
    for index in (*range(-3, 30), TOP, -TOP - 1, -TOP + 1):
        if index in elements:
            assert unravel([index], shape, strides).tolist() == [elements[index]]
        else:
            with pytest.raises(ValueError, match=f"flat index {index} in row 0 .* axis [01] "):
                unravel([index], shape, strides)
    with pytest.raises(ValueError, match=f"flat index {2**63 + 1} in row 0 is out of range"):
        unravel(np.uint64([2**63 + 1]), (3, 4))


def test_large_strided_input_on_several_threads():
    shape, rng = (50, 7, 1000), np.random.default_rng(0)
    coords = rng.integers(0, shape, (300_007, 3)).copy("F")[::-1]
    strays = coords.copy()
    strays[rng.integers(0, len(coords), 900)] -= shape
    with threads(3):
        flat = ravel(coords, shape)
        np.testing.assert_array_equal(flat, coords @ (7000, 1000, 1))
        np.testing.assert_array_equal(unravel(flat[::-1], shape), coords[::-1])
        np.testing.assert_array_equal(ravel(strays, shape, mode=" Wrap"), flat)


@pytest.mark.parametrize("row", [0, 13, 150_000, 300_004])
def test_errors_name_the_first_bad_row_and_its_axis(row):
    coords, flat = np.zeros((300_007, 3), np.int64), np.zeros(300_007, np.int64)
    coords[[row, -1], 1], flat[[row, -1]] = -1, 24
    before = coords.copy()
    with threads(3):
        with pytest.raises(ValueError, match=f"coordinate -1 in row {row} .* axis 1 of"):
            ravel(coords, (2, 3, 4))
        with pytest.raises(ValueError, match=f"index 24 in row {row} is out of range for axis 2"):
            unravel(flat, (2, 3, 4), (1, 2, 6))
    np.testing.assert_array_equal(coords, before)


def test_tensors_give_tensors_and_unravel_keeps_the_shape_of_its_input():
    grid = torch.arange(24).reshape(2, 3, 4).permute(2, 0, 1)
    coords = unravel(grid, grid.shape, grid.stride())
    torch.testing.assert_close(coords, torch.ones(4, 2, 3).nonzero().reshape(4, 2, 3, 3))
    torch.testing.assert_close(ravel(coords.view(-1, 3), grid.shape, grid.stride()), grid.flatten())
    assert unravel(7, (3, 4)).tolist() == [1, 3]


def test_an_empty_shape_holds_no_entry():
    assert ravel(np.empty((0, 2), int), (0, 3)).shape == (0,)
    assert unravel(np.empty(0, int), (3, 0)).shape == (0, 2)
    for mode in ("raise", "clip", "wrap"):
        with pytest.raises(ValueError, match=r"row 0 .* axis 1"):
            ravel([[0, 0]], (3, 0), mode=mode)
    with pytest.raises(ValueError, match=r"row 0 .* axis 1"):
        unravel([0], (3, 0))


@pytest.mark.parametrize(
    ("shape", "strides", "error", "message"),
    [
        ((2**32, 2**31), None, ValueError, "overflows int64"),
        ((3, 2), (2**62, 1), ValueError, "overflows int64"),
        ((3, -1), None, ValueError, "negative length"),
        ((3, 4), (4, -1), ValueError, "strides .* negative"),
        ((3, 4), (1,), ValueError, "one entry per axis"),
        ((3, 4.0), None, TypeError, "shape must be an integer or several"),
        ((3, 4), "F", TypeError, "strides must be an integer or several"),
        ("", None, TypeError, "shape must be an integer or several"),
    ],
)
def test_bad_layouts_are_named(shape, strides, error, message):
    with pytest.raises(error, match=message):
        ravel([[0, 0]], shape, strides)
    with pytest.raises(error, match=message):
        unravel([0], shape, strides)


@pytest.mark.parametrize("strides", [(1, 1), (0, 1), (3, 1)])
def test_overlapping_strides_ravel_but_do_not_unravel(strides):
    assert ravel([[2, 3]], (3, 4), strides).tolist() == plain_ravel([[2, 3]], strides)
    with pytest.raises(ValueError, match="overlaps"):
        unravel([0], (3, 4), strides)


def test_other_bad_arguments_are_named():
    with pytest.raises(ValueError, match="raise, clip, wrap, not 'throw'"):
        ravel([[0]], 3, mode="throw")
    with pytest.raises(ValueError, match=r"\(1, 2\) do not fit shape \(3,\)"):
        ravel([[0, 0]], 3)
    with pytest.raises(TypeError, match=r"dtype of flat .* not float64"):
        unravel([0.0], 3)


def test_an_empty_list_holds_integers():
    assert unravel([], (3, 4)).shape == (0, 2)
