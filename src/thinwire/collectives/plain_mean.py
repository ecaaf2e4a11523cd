"""The uncompressed mean of a large array on the host, sent from where it lies.

The general exchange would copy it into messages and out of them, which doubles the time on a fast
link. The bits are the same.
"""

from collections.abc import Sequence

import numpy as np

from thinwire._kernels.devices import HOST
from thinwire._kernels.dtypes import FLOAT32, FLOAT64, Array, Buffer
from thinwire.codecs.plan import Plan, Run
from thinwire.codecs.recipe import UNCOMPRESSED, Policy
from thinwire.collectives.boxes import Parts
from thinwire.collectives.bundles import Bundle
from thinwire.collectives.mean import Router
from thinwire.collectives.shares import split, start_gathering, start_scattering
from thinwire.collectives.squeeze import is_worthwhile
from thinwire.collectives.transport import as_bytes

_BLOCK = 1 << 16  # values that are added up while they are in the cache
# Up to this many values, two ranks save more by a single round than by adding half each.
_MOST_SWAPPED = 1 << 21


def suits(values: Buffer, machines: Sequence[int]) -> bool:
    """The general exchange sends less where machines have several ranks, or values are zero."""
    is_flat = len(machines) > 1 and max(machines) in (0, len(machines) - 1)
    is_wide = type(values) is np.ndarray and values.dtype in (FLOAT32, FLOAT64)
    return is_flat and is_wide and len(values) >= _BLOCK and not is_worthwhile(as_bytes(values))


class PlainMean(Bundle):
    policy = UNCOMPRESSED

    def __init__(self, count: int, itemsize: int) -> None:
        self._count, self._itemsize = count, itemsize

    def plan(self, routers: Sequence[Router], policy: Policy) -> Plan:
        (transport, *_), ring, _ = routers[0]
        rank, size, peers = transport.rank, transport.size, transport.peers
        own = self._count * (rank + 1) // size - self._count * rank // size
        parts = Parts([own * self._itemsize * (i != rank) for i in range(size)], rank)

        def swap(run: Run) -> None:
            sent, received = ({peers[0]: as_bytes(each)} for each in (run.values, run.out))
            run.messages[parts] = transport.start(sent, received)

        def average_swapped(run: Run) -> None:
            run.wait(parts)
            _average([run.values, run.out], run.out)

        def scatter(run: Run) -> None:
            box = ring.take(HOST, parts)
            addends = [box.whole[span].view(run.out.dtype) for span in parts.spans]
            addends[rank] = split(run.values, size)[rank]
            run.held[parts] = box, addends
            run.messages[parts] = start_scattering(transport, run.values, addends)

        def gather(run: Run) -> None:
            run.wait(parts)
            box, addends = run.held.pop(parts)
            _average(addends, split(run.out, size)[rank])
            ring.give_back(box)
            run.messages[parts] = start_gathering(transport, run.out)

        if size == 2 and self._count <= _MOST_SWAPPED:
            return Plan([[swap], [average_swapped]])
        return Plan([[scatter], [gather], [lambda run: run.wait(parts)]])


@np.errstate(all="ignore", over="raise")
def _average(addends: Sequence[Array], out: Array) -> None:
    sums, count = np.empty(_BLOCK, out.dtype), len(addends)
    for start in range(0, len(out), _BLOCK):
        first, second, *rest = blocks = [each[start : start + _BLOCK] for each in addends]
        try:
            total, divisor = np.add(first, second, sums[: len(first)]), float(count)
            for each in rest:
                total += each
        except FloatingPointError:  # the mean may fit, and a power of two shrinks without rounding
            shrink = 0.5 ** (count - 1).bit_length()
            total, divisor = np.add.reduce([each * shrink for each in blocks]), count * shrink
        if count & count - 1:
            np.divide(total, divisor, out[start : start + _BLOCK])
        else:  # as exact, and faster
            np.multiply(total, 1 / divisor, out[start : start + _BLOCK])
