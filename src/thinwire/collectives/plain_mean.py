"""The uncompressed mean of a large array on the host, sent from where it lies.

The general exchange would copy it into messages and out of them, which doubles the time on a fast
link. The bits are the same, but for subnormal means that lie beside an infinite sum.
"""

import functools
from collections.abc import Sequence

import numpy as np

from thinwire._kernels.cpu.averaging import average
from thinwire._kernels.dtypes import FLOAT32, FLOAT64, Array, Buffer
from thinwire.collectives.shares import combine
from thinwire.collectives.squeeze import is_worthwhile
from thinwire.collectives.transport import Transport, as_bytes

_FEWEST = 1 << 16  # values


def suits(values: Buffer, machines: Sequence[int]) -> bool:
    """The general exchange sends less where machines have several ranks, or values are zero."""
    is_flat = len(machines) > 1 and max(machines) in (0, len(machines) - 1)
    is_wide = type(values) is np.ndarray and values.dtype in (FLOAT32, FLOAT64)
    return is_flat and is_wide and len(values) >= _FEWEST and not is_worthwhile(as_bytes(values))


def take(transport: Transport, values: Array, out: Array, weights: Array | None) -> None:
    shares = (1.0,) * transport.size if weights is None else tuple(weights.tolist())
    combine(transport, values, out, functools.partial(average, shares))
