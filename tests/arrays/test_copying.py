import itertools

import numpy as np
import pytest

from thinwire.arrays.copying import copy_into, flattened


@pytest.mark.parametrize("shape", [(256, 1024), (50_001, 3), (37, 1, 53, 41)])
def test_every_order_of_axes_is_copied_right(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    for order in itertools.permutations(range(len(shape))):
        view = x.transpose(order)[::-1]
        np.testing.assert_array_equal(flattened(view), view.ravel())
        out = np.zeros_like(x).transpose(order)
        copy_into(out, view.copy())
        np.testing.assert_array_equal(out, view)
