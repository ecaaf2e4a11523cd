"""Averaging a few numbers over all ranks, to be read some steps later."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from thinwire._kernels.dtypes import BFLOAT16, Array
from thinwire.arrays.interop import as_buffer, as_numpy, as_tensor
from thinwire.codecs.policy import UNCOMPRESSED
from thinwire.codecs.recipe import Step
from thinwire.codecs.state import State
from thinwire.collectives.exchange import Round
from thinwire.collectives.group import Group
from thinwire.collectives.mean import MeanPlan
from thinwire.collectives.pipeline import Pipeline
from thinwire.collectives.shards import Placed
from thinwire.collectives.transport import Wait


class Report:
    """The numbers travel as bfloat16, and every rank reads the same bits."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = [group for group in groups if group.size > 1]
        self._plans: list[MeanPlan] = []
        self._unread: Callable[[], Array] | None = None
        self.bytes_sent = 0

    def send(self, numbers: Tensor, seed: int, pipeline: Pipeline) -> None:
        """There must be equally many `numbers` each time."""
        placed, model = [Placed(0, 0, (len(numbers),))], [len(numbers)]
        if not self._plans:
            for group in self._groups:
                # Along a mesh's second axis all groups must round alike, whatever their machines.
                machines = range(group.size) if self._plans else group.machines
                plan = MeanPlan(group.transport, machines, UNCOMPRESSED, BFLOAT16, placed, model)
                self._plans.append(plan)
        pipeline.add(self._average(numbers, seed), sum(plan.rounds for plan in self._plans))

    def _average(self, numbers: Tensor, seed: int) -> Iterator[Wait]:
        values = as_buffer(numbers.bfloat16())
        for plan in self._plans:
            yield from plan.run(Round(values, values, seed, Step(State())))
            self.bytes_sent += plan.bytes_sent
        self._unread = _start_download(as_tensor(values).float())

    def read(self) -> Array | None:
        """The last mean, unless it has been read."""
        unread, self._unread = self._unread, None
        return unread() if unread else None


def _start_download(tensor: Tensor) -> Callable[[], Array]:
    """The result waits for this copy alone, and not for the steps that were queued after it."""
    if not tensor.is_cuda:
        return lambda: as_numpy(tensor)
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(tensor.device))

    def wait() -> Array:
        done.synchronize()
        return copy.numpy()

    return wait
