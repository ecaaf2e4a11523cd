"""The compressed mean of a flat buffer of tensors.

Where machines have several ranks, those first average among themselves, uncompressed, each taking
one lane of the values. The ranks with the same lane then average between machines, and share the
result at home. So a value crosses the slow link equally often however many ranks a machine has.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from thinwire._kernels.dtypes import DType
from thinwire._kernels.layout import segment_table
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.recipe import Recipe
from thinwire.collectives.exchange import Exchange, Round
from thinwire.collectives.shards import Placed, cut
from thinwire.collectives.transport import Transport, Wait


def _no_wait() -> None:
    pass


class MeanPlan:
    """How one buffer is averaged. `model` lists the sizes of all tensors, as for `cut`."""

    def __init__(
        self,
        transport: Transport,
        machines: Sequence[int],
        recipe: Recipe,
        dtype: DType,
        placed: Sequence[Placed],
        model: Sequence[int],
        plain_below: int = 0,
    ) -> None:
        if transport.size == 1:
            recipe = Recipe(Uncompressed(), momentum=recipe.momentum)
        if max(machines) == 0:  # whoever runs on one machine still wants to see the codec at work
            machines = range(transport.size)
        homes: list[list[int]] = [[] for _ in range(max(machines) + 1)]
        for rank, machine in enumerate(machines):
            homes[machine].append(rank)
        home, lanes = homes[machines[transport.rank]], min(map(len, homes))
        lane = home.index(transport.rank)

        # Two ranks can swap payloads for the same traffic, and spare a second quantisation.
        owners = 1 if len(homes) == 2 and not recipe.codec.two_way else len(homes)
        shards = cut(placed, model, lanes * owners)
        self._slow_rounds = min(owners, 2)
        self._inside = self._between = None
        if len(home) > 1:
            by_lane = [np.concatenate(shards[i::lanes]) for i in range(lanes)]
            by_lane += [segment_table([])] * (len(home) - lanes)
            self._inside = Exchange(transport, home, by_lane, Recipe(Uncompressed()), dtype)
        if lane < lanes:
            self._between = Exchange(
                transport,
                [ranks[lane] for ranks in homes],
                shards[lane::lanes],
                recipe,
                dtype,
                plain_below=plain_below,
                weights=list(map(len, homes)),
            )
        self._has_homes = len(homes) < transport.size
        self.rounds = self._slow_rounds + 2 * self._has_homes

    @property
    def bytes_sent(self) -> int:
        """What this rank sends per run, apart from the traffic inside its machine."""
        return self._between.scatter_bytes + self._between.gather_bytes if self._between else 0

    def run(self, this: Round) -> Iterator[Wait]:
        """Write the mean to `this.out`. The caller waits on what is yielded, and then resumes.

        Every rank yields `rounds` times, with a part in the round or not, so that ranks which
        interleave several runs alike also start their messages in the same order.
        """
        if self._inside:
            at_home = yield from self._inside.scatter(this)
            this = this._replace(values=this.out)
        elif self._has_homes:
            yield _no_wait
        if self._between:
            yield from self._between.gather(this, (yield from self._between.scatter(this)))
        else:
            yield from [_no_wait] * self._slow_rounds
        if self._inside:
            yield from self._inside.gather(this, at_home)
        elif self._has_homes:
            yield _no_wait
