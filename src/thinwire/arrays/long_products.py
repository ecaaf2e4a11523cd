"""Products whose partial results would leave float64's range."""

import numpy as np

from thinwire._kernels.dtypes import FLOAT64, Array, DType

_AT_ONCE = 512  # fractions of at least a half, whose product stays in range


@np.errstate(all="ignore")
def row_products(factors: Array, dtype: DType) -> Array:
    """Exponents are added apart, so only a whole product can overflow or vanish."""
    fractions, exponents = factors.astype(FLOAT64, copy=False), np.zeros(len(factors), np.int64)
    while True:
        fractions, more = np.frexp(fractions)
        exponents += more.sum(1)
        if (count := fractions.shape[1]) == 1:
            return np.ldexp(fractions[:, 0], exponents).astype(dtype)
        fractions = np.multiply.reduceat(fractions, range(0, count, _AT_ONCE), 1)
