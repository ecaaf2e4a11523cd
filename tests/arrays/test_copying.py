import itertools

import numpy as np
import pytest

from thinwire.arrays.copying import _FITS_THE_CACHE, copy_into, flattened


@pytest.mark.parametrize("shape", [(256, 1024), (50_001, 3), (67, 1, 53, 41), (131, 130, 3, 3)])
def test_every_order_of_axes_is_copied_right(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for order in itertools.permutations(range(len(shape))):
        view = x.transpose(order)[::-1]
        assert view.size > _FITS_THE_CACHE
        np.testing.assert_array_equal(flattened(view), view.ravel())
        out = np.zeros_like(x).transpose(order)
        copy_into(out, view.copy())
        np.testing.assert_array_equal(out, view)


@pytest.mark.parametrize("shape", [(400_001,), (3, 300_001), (1000, 601)])
def test_slices_and_broadcasts_are_copied_right(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for view in x[..., ::2], np.broadcast_to(x[:1], shape), np.broadcast_to(x[..., :1], shape):
        np.testing.assert_array_equal(flattened(view), view.ravel())
