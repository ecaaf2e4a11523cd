"""What a run has sent and spent in all, and what crosses the link without being counted."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from thinwire.collectives.link import FAR

KINDS = "exchanges", "start-up", "buffers", "weights", "probes"
EXCHANGES, START_UP, BUFFERS, WEIGHTS, PROBES = KINDS
_TOTALS = ("counted_steps", "coding_seconds", "waiting_seconds")
_NAMES = (*_TOTALS, *(f"{kind} {which}" for kind in KINDS for which in ("sent", "plain")))
_log = logging.getLogger("thinwire")


class Ledger:
    """Its methods take the `live` totals that the hook keeps itself, under the same names."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()  # beyond those
        self.round_trip = 0.0  # seconds
        self.left_out = [
            "the headers of TCP/IP, about 5%, and control messages",
            "collectives that the script or its trainer starts",
        ]
        self._costs: set[str] = set()
        self._own_start = 0

    def count_start(self, sent: int) -> None:
        """What `register` has sent, which no state that is loaded afterwards knows of."""
        self._own_start += sent
        self.count(START_UP, sent)

    def count(self, kind: str, sent: int, plain: int | None = None) -> None:
        """Unless `plain` says otherwise, as much would have been sent without thinwire."""
        self._totals[f"{kind} sent"] += sent
        self._totals[f"{kind} plain"] += sent if plain is None else plain

    def leave_out(self, what: str) -> None:
        if what not in self.left_out:
            self.left_out.append(what)

    def mention(self, cost: str, rank: int) -> None:
        """Say once what a setting costs, if the machines are far apart."""
        if self.round_trip >= FAR and rank == 0 and cost not in self._costs:
            self._costs.add(cost)
            _log.warning(
                "thinwire: a round trip takes %.0f ms, and %s", 1e3 * self.round_trip, cost
            )

    def state_dict(self, live: Mapping[str, float]) -> dict[str, float]:
        return {name: self._totals[name] + live.get(name, 0) for name in _NAMES}

    def stats(self, live: Mapping[str, float]) -> dict[str, Any]:
        totals = self.state_dict(live)
        traffic = {k: {w: totals[f"{k} {w}"] for w in ("sent", "plain")} for k in KINDS}
        sent, plain = (sum(each[which] for each in traffic.values()) for which in ("sent", "plain"))
        return {
            **{name: totals[name] for name in _TOTALS},
            **{"bytes_sent": sent, "bytes_plain": plain, "bytes_saved": plain - sent},
            **{"traffic": traffic, "left_out": [*self.left_out]},
        }

    def resume(self, saved: Mapping[str, Any], live: Mapping[str, float]) -> None:
        """Go on from `checked_totals`; in a new process, also from what its start has sent."""
        present = self.state_dict(live)
        is_own = all(saved.get(name, 0) == present[name] for name in _NAMES if name not in _TOTALS)
        self._totals = Counter({name: saved.get(name, 0) - live.get(name, 0) for name in _NAMES})
        if not (is_own or live["coding_seconds"]):
            self.count(START_UP, self._own_start)


def checked_totals(saved: Any) -> Mapping[str, float]:
    if not isinstance(saved, Mapping) or not all(
        type(each) in (int, float) and 0 <= each < math.inf for each in saved.values()
    ):
        raise ValueError("the totals in the hook's state are malformed")
    return saved
