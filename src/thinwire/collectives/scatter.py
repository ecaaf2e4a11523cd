"""A compressed reduce-scatter: each rank gets the mean of just the segments that it owns.

Where all machines have the same number of ranks, those first average among themselves,
uncompressed, so that a value crosses the slow link once per machine and not once per rank.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from thinwire._kernels.dtypes import Array, DType
from thinwire.codecs.policy import UNCOMPRESSED, Policy
from thinwire.collectives.exchange import Exchange, Round
from thinwire.collectives.team import join_team
from thinwire.collectives.transport import Transport, Wait


class ScatterPlan:
    """How one buffer is averaged into shards. `shards` has each rank's segments."""

    def __init__(
        self,
        transport: Transport,
        machines: Sequence[int],
        policy: Policy,
        dtype: DType,
        shards: Sequence[Array],
    ) -> None:
        ranks, sizes = np.argsort(machines, kind="stable"), np.bincount(machines)
        # On one machine, as on unequal ones, every rank counts as a machine.
        lanes = sizes[0] if len(sizes) > 1 and np.all(sizes == sizes[0]) else 1
        grid = ranks.reshape(-1, lanes)
        self._exchanges = []
        self._crosses = len(grid) > 1
        if lanes > 1 and (home := join_team(transport, grid.tolist(), is_slow=False)):
            by_lane = [np.concatenate([shards[rank] for rank in owners]) for owners in grid.T]
            self._exchanges.append(Exchange(home, by_lane, UNCOMPRESSED, dtype))
        if self._crosses and (peers := join_team(transport, grid.T.tolist(), is_slow=True)):
            owned = [shards[rank] for rank in peers.ranks]
            self._exchanges.append(Exchange(peers, owned, policy, dtype))
        self.rounds = len(self._exchanges)

    @property
    def bytes_sent(self) -> int:
        """As in `MeanPlan`."""
        return self._exchanges[-1].bytes_sent if self._crosses else 0

    def run(self, this: Round) -> Iterator[Wait]:
        """Write the mean of this rank's segments to `this.out`, which may be `this.values`.

        The rest of `out` is left undefined. The caller waits on what is yielded, and then resumes.
        """
        for exchange in self._exchanges:
            yield from exchange.scatter(this)
            this = this._replace(values=this.out)
