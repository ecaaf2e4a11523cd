"""How long a training step takes when its gradients cross a link."""

import bisect
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

# Of an Ethernet frame's 1,514 bytes, TCP leaves 1,448 to the payload.
PAYLOAD_SHARE = 1448 / 1514

_FIRST_BUCKET_VALUES, _BUCKET_VALUES = 2**20 / 4, 25 * 2**20 / 4  # DDP's defaults
_SEGMENT_BYTES = 2**20
_BACKWARD_SHARE = 2 / 3
# From 1 kbit/s to 10 Tbit/s, in steps of about 1%.
_LINKS = [10 ** (exponent / 200) for exponent in range(600, 2601)]


class Cost(NamedTuple):
    """The bits that a way of sending gradients takes per value, and its time for a whole model."""

    bits: float
    encode_seconds: float = 0.0
    decode_seconds: float = 0.0
    call_seconds: float = 0.0
    means: int = 0  # that thinwire takes one after another; with none, the backend's all-reduce


class Embedding(NamedTuple):
    """A table, and how many ids one worker looks up in a step."""

    rows: int
    width: int
    lookups: int

    def idle_values(self, tile: int) -> float:
        """Those that share no tile with a row in use, if all ids are equally likely."""
        chances = self.lookups * max(tile / self.width, 1)
        return self.rows * self.width * (1 - 1 / self.rows) ** chances


@dataclass(frozen=True)
class Setting:
    """A job with float32 gradients. Each worker has a link of `link` bit/s in each direction."""

    parameters: int
    compute_seconds: float
    workers: int
    link: float
    round_trip: float = 0.0
    over_gloo: bool = True

    def payload_bytes(self, cost: Cost) -> float:
        """What one worker sends in a step, in plain DDP's ring as in thinwire."""
        return 2 * (self.workers - 1) / self.workers * self.parameters * cost.bits / 8

    def _traffic_seconds(self, cost: Cost) -> float:
        return 8 * self.payload_bytes(cost) / (self.link * PAYLOAD_SHARE)

    def step_seconds(self, cost: Cost) -> float:
        """Computing, coding, and the traffic that the backward pass does not hide."""
        # Two workers swap payloads. Among more, each encodes its share of the mean as well.
        encodings = 1 + (self.workers > 2) / self.workers
        coding = encodings * cost.encode_seconds + 2 * cost.decode_seconds
        traffic = self._traffic_seconds(cost)
        # Every bucket but the last can travel while later ones are computed.
        early = 1 - 1 / math.ceil(self.parameters / _BUCKET_VALUES)
        hidden = early * min(traffic, _BACKWARD_SHARE * self.compute_seconds)
        waiting = traffic - hidden + self._latency_seconds(cost)
        return self.compute_seconds + cost.call_seconds + coding + waiting

    def _latency_seconds(self, cost: Cost) -> float:
        """What round trips add to the traffic."""
        workers = self.workers
        if cost.means:  # which two workers take by swapping, and more through owners
            return cost.means * min(workers - 1, 2) * self.round_trip / 2
        after_first = max(self.parameters - _FIRST_BUCKET_VALUES, 0)
        buckets = 1 + math.ceil(after_first / _BUCKET_VALUES)
        if not self.over_gloo:  # a ring for each bucket
            return buckets * (workers - 1) * self.round_trip
        # Gloo's ring passes a bucket round twice, in segments, with a handshake for every two.
        values = min(max(after_first, self.parameters - after_first), _BUCKET_VALUES)
        segments = max(math.ceil(values * cost.bits / 8 / _SEGMENT_BYTES / workers), 2)
        handshakes = 2 * math.ceil(segments * (workers - 1) / 2)
        # Two buckets travel at once, so one's traffic fills the other's pauses. Between two
        # workers, handshakes queue behind it instead.
        seconds = max(after_first / _BUCKET_VALUES / 2, 1) * handshakes * self.round_trip
        others = self._traffic_seconds(cost) * min(1 - values / self.parameters, 0.5)
        return max(seconds - others * (workers > 2 or buckets > 2), (workers - 1) * self.round_trip)

    @property
    def slowness(self) -> float:
        """The time of plain DDP's traffic over the time of computing."""
        return self._traffic_seconds(Cost(32)) / self.compute_seconds

    def trickle_multiple(self) -> float:
        """Trickle's time to plain DDP's loss over that on a perfect link, as benchmarked."""
        decades = math.log10(max(self.slowness, 10))
        return (1.05 + 0.15 * decades) ** math.log2(self.workers)

    def break_even(self, cost: Cost, plain: Cost) -> float:
        """The link, in bit/s, above which `cost` gives a slower step than `plain`, if any."""

        def loses(link: float) -> bool:
            there = replace(self, link=link)
            return there.step_seconds(cost) >= there.step_seconds(plain)

        return [*_LINKS, math.inf][bisect.bisect(_LINKS, False, key=loses)]
