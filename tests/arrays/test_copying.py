import itertools

import numpy as np
import pytest

from thinwire.arrays.copying import _FEW, copy_into, flattened


@pytest.mark.parametrize("shape", [(256, 1024), (50_001, 3), (67, 1, 53, 41), (131, 130, 3, 3)])
def test_every_order_of_axes_is_copied_right(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for order in itertools.permutations(range(len(shape))):
        view = x.transpose(order)[::-1]
        assert view.size > _FEW
        np.testing.assert_array_equal(flattened(view), view.ravel())
        out = np.zeros_like(x).transpose(order)
        copy_into(out, view.copy())
        np.testing.assert_array_equal(out, view)


@pytest.mark.parametrize("shape", [(400_001,), (3, 300_001), (1000, 601)])
def test_slices_and_broadcasts_are_copied_right(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for view in x[..., ::2], np.broadcast_to(x[:1], shape), np.broadcast_to(x[..., :1], shape):
        np.testing.assert_array_equal(flattened(view), view.ravel())


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8", "c16"])
def test_random_views_are_copied_right_and_nothing_beside_them_is_touched(dtype):
    random = np.random.default_rng(0)

    def view_of(shape):
        """With its whole array, and a function that takes the same view of another."""
        order, steps = random.permutation(len(shape)), random.choice([1, 1, 1, -1, 2], len(shape))
        extents = np.array(shape) * abs(steps) + random.integers(0, 2, len(shape))
        whole = random.integers(0, 200, extents[order]).astype(dtype)
        index = tuple(slice(None, None, step) for step in steps), tuple(map(slice, shape))
        return whole, lambda array: array.transpose(order.argsort())[index[0]][index[1]]

    for shape in [(40_003,), (257, 131), (17, 2999), (9001, 5), (33, 35, 37), (3, 70, 2, 90)] * 6:
        (source, in_source), (out, in_out) = view_of(shape), view_of(shape)
        in_out(expected := out.copy())[...] = in_source(source)
        copy_into(in_out(out), in_source(source))
        np.testing.assert_array_equal(out, expected)
