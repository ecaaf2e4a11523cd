"""The uncompressed mean of an array on the host, sent from where it lies.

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


def takes(values: Buffer, ranks: int) -> bool:
    return type(values) is np.ndarray and values.dtype in (FLOAT32, FLOAT64) and ranks > 1


def suits(values: Array, machines: Sequence[int], can_squeeze: bool) -> bool:
    """The general exchange sends less where machines have several ranks, or values are zero."""
    is_flat = max(machines) in (0, len(machines) - 1)
    return is_flat and not (can_squeeze and is_worthwhile(as_bytes(values)))


def _shares(ranks: int, weights: Array | None) -> tuple[float, ...]:
    return (1.0,) * ranks if weights is None else tuple(weights.tolist())


def take(transport: Transport, values: Array, out: Array, weights: Array | None) -> None:
    combine(transport, values, out, functools.partial(average, _shares(transport.size, weights)))


def take_from(messages: Sequence[bytes], out: Array, weights: Array | None) -> None:
    """Each rank's message begins with its values."""
    addends = [np.frombuffer(each, out.dtype, len(out)) for each in messages]
    average(_shares(len(messages), weights), addends, out)
