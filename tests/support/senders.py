"""Values whose mean is hard to take tile by tile."""

import ml_dtypes
import numpy as np
from support.codecs import normal

NOT_FINITE_TILE = 7


def awkward_senders(dtype):
    """Three senders' values: ten tiles with one difficulty each, the last of them short."""
    x, limits = normal((3, 10, 256), np.float64), ml_dtypes.finfo(dtype)
    x[:, 1] *= normal((3, 256), seed=1) > 0  # masks that differ
    x[0, 2] = x[1:, 2, :100] = 0  # a tile of zeros beside masks
    x[1, 3, ::2] = 0  # a mask beside none
    x[:, 4] = 0
    x[:, 5] = np.sign(x[0, 5]) * float(limits.max) * np.array([[1], [0.9], [0.8]])
    x[:, 6] *= np.array([[float(limits.tiny)], [float(limits.max) / 8], [1]])
    x[:, NOT_FINITE_TILE, :9] = 0
    x[1, NOT_FINITE_TILE, 20] = np.inf
    x[:, 8] *= float(limits.smallest_subnormal) * np.array([[300], [0], [40]])
    return np.ascontiguousarray(x.reshape(3, -1)[:, :-56].astype(dtype))
