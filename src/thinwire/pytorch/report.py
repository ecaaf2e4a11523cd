"""Averaging a few numbers over all ranks, beside the gradients."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from thinwire._kernels.dtypes import BFLOAT16, FLOAT32, Array, Buffer
from thinwire.arrays.interop import as_buffer, as_numpy, as_tensor
from thinwire.codecs.plan import Placed, Plan, Run
from thinwire.codecs.recipe import UNCOMPRESSED, Policy
from thinwire.collectives.bundles import Bundle
from thinwire.collectives.engine import Engine
from thinwire.collectives.mean import Router


class Report(Bundle):
    """The `count` numbers travel as bfloat16, and every rank reads the same bits."""

    policy = UNCOMPRESSED

    def __init__(self, engine: Engine, count: int) -> None:
        self._engine, self._count = engine, count
        self._unread: Callable[[], Array] | None = None

    def plan(self, routers: Sequence[Router], policy: Policy) -> Plan:
        first, *others = (each for each in routers if each.peers.transport.size > 1)
        # Along a mesh's second axis all groups must round alike, whatever their machines.
        apart = [
            r._replace(peers=r.peers._replace(machines=range(len(r.peers.machines))))
            for r in others
        ]
        request = policy, BFLOAT16, [Placed(0, 0, (self._count,))], [self._count]
        return functools.reduce(Plan.then, [each.plan(*request) for each in (first, *apart)])

    def send(self, numbers: Tensor, then: Callable[[Tensor], object] | None = None) -> None:
        """Their mean is for `then`, or else for `read`."""

        def arrived(run: Run) -> None:
            if then:
                then(as_tensor(run.out))
            else:
                self._unread = _start_download(run.out)

        self._engine.start(self, as_buffer(numbers.bfloat16()), then=arrived)

    def read(self) -> Array | None:
        """The last mean, unless it has been read."""
        unread, self._unread = self._unread, None
        return unread() if unread else None


def _start_download(means: Buffer) -> Callable[[], Array]:
    """The result waits for this copy alone, and not for the steps that were queued after it."""
    if not (isinstance(means, Tensor) and means.is_cuda):
        return lambda: as_numpy(means).astype(FLOAT32)
    tensor = means.float()
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(tensor.device))

    def wait() -> Array:
        done.synchronize()
        return copy.numpy()

    return wait
