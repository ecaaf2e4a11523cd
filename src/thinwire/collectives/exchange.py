"""The two halves of a compressed mean among some ranks, each of which owns some segments.

1. Scatter: each rank encodes all its values, and sends each owner its segments.
2. Gather: each owner encodes the mean of what it received, and sends that to every rank.

A rank so sends under two payloads, however many ranks there are. Everyone decodes the same bytes,
the owners too, and ends with the same bits. Both halves are generators that yield their one wait.
"""

from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from thinwire._kernels.cpu.mixing import GOLDEN_GAMMA
from thinwire._kernels.device import Device
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BYTE, Array, Buffer, DType
from thinwire._kernels.layout import SOURCE, Layout, one_source, starts_of
from thinwire.codecs.policy import Policy
from thinwire.codecs.recipe import Recipe, Step
from thinwire.collectives.squeeze import Squeezed
from thinwire.collectives.transport import Transport, Wait
from thinwire.errors import PeerError

# A scattered message carries its seed: under another, its payload would decode to noise.
_HEADER = np.dtype([("zero", "<u8"), ("seed", "<u8")])


class Round(NamedTuple):
    """One use of an exchange. `values` and `out` are flat, and may be the same array."""

    values: Buffer
    out: Buffer
    seed: int
    step: Step


class Exchange:
    """Who sends which bytes to whom; worked out once, and used every step."""

    def __init__(
        self,
        transport: Transport,
        ranks: Sequence[int],
        shards: Sequence[Array],
        policy: Policy,
        dtype: DType,
        weights: Sequence[int] | None = None,
    ) -> None:
        """`shards` has each rank's segments; or just one table, which every rank then averages."""
        self._transport, self._policy, self._dtype = transport, policy, dtype
        self._ranks, self._me = ranks, ranks.index(transport.rank)
        self._others = [(self._me + i) % len(ranks) for i in range(1, len(ranks))]
        self._weights = weights or [1] * len(ranks)
        self._has_owners = len(shards) > 1

        tables = [self._message(shard) for shard in shards]
        lengths = np.array([_HEADER.itemsize + table["nbytes"].sum() for table in tables])
        starts, own = starts_of(lengths), self._me * self._has_owners
        self._own = self._parts(tables[own])
        for table, start in zip(tables, starts, strict=True):
            table["offset"] += start
        self._all = self._parts(np.concatenate(tables))
        spans = [slice(at, at + n) for at, n in zip(starts.tolist(), lengths.tolist(), strict=True)]
        self._spans = spans if self._has_owners else spans * len(ranks)
        self._nbytes, self._own_nbytes = int(lengths.sum()), int(lengths[own])
        self._header_places = starts[:, None] + np.arange(_HEADER.itemsize)
        self._expected_seed: int | None = None
        self.bytes_sent = 0  # since the last scatter began

    def _message(self, shard: Array) -> Array:
        table = shard.copy()
        for recipe, chosen in self._policy.divide(table):
            table["row"][chosen] *= recipe.codec.needs_row_mask
            table["nbytes"][chosen] = recipe.codec.sizes(table[chosen], self._dtype)
        table["offset"] = _HEADER.itemsize + starts_of(table["nbytes"])
        return table

    def _parts(self, table: Array) -> list[tuple[Recipe, Layout]]:
        return [
            (recipe, Layout(table[chosen], self._dtype, between_ranks=True))
            for recipe, chosen in self._policy.divide(table)
        ]

    def _seed_of(self, sender: int, seed: int) -> int:
        """Senders' errors are independent, and average out. The reply's sender is -1."""
        is_shared = self._policy.recipe.codec.shares_seed
        return (seed * GOLDEN_GAMMA + (0 if is_shared else sender)) % 2**64

    def scatter(self, this: Round) -> Iterator[Wait]:
        """Write the mean of this rank's segments to `out`."""
        inbox, sources = yield from self._send_to_owners(this)
        for recipe, layout in self._own:
            this.step.state.note(recipe.codec.decode(inbox, sources, layout, this.out))

    def gather(self, this: Round) -> Iterator[Wait]:
        """Replace `out`, in which each owner holds its own segments, by what they all send."""
        replies, own, seed = self._blank_replies(this)
        for recipe, layout in self._own:
            recipe.codec.for_reply().encode(this.out, layout, own, seed)
        yield from self._share(this, replies, seed)

    def mean(self, this: Round) -> Iterator[Wait]:
        """Both halves at once, so that a codec may go straight from the payloads to its reply."""
        if not self._has_owners:
            yield from self.scatter(this)
            return
        inbox, sources = yield from self._send_to_owners(this)
        replies, own, seed = self._blank_replies(this)
        for recipe, layout in self._own:
            recipe.reply(inbox, sources, layout, this.out, own, seed, this.step)
        del inbox
        yield from self._share(this, replies, seed)

    def _send_to_owners(self, this: Round) -> Generator[Wait, None, tuple[Buffer, Array]]:
        """Return every rank's payload for this rank's segments, and their `SOURCE`s."""
        device = device_of(this.values)
        inbox = device.empty((len(self._ranks), self._own_nbytes), BYTE)
        outbox = device.empty(self._nbytes, BYTE) if self._has_owners else inbox[self._me]
        seeds = [self._seed_of(sender, this.seed) for sender in range(len(self._ranks))]
        for recipe, layout in self._all:
            recipe.encode(this.values, layout, outbox, seeds[self._me], this.step)
        messages = [outbox[span] for span in self._spans]
        outbox[device.table(self._header_places)] = device.put(
            np.array([(0, this.seed)], _HEADER).view(BYTE)
        )
        self.bytes_sent = 0
        wait = self._start(
            device,
            {self._ranks[i]: messages[i] for i in self._others},
            {self._ranks[i]: inbox[i] for i in self._others},
        )
        if self._has_owners:
            inbox[self._me] = messages[self._me]
        yield wait

        # Looking would stall a GPU. Ranks that agreed and then all counted on by one still agree.
        if device.is_host or this.seed != self._expected_seed:
            self._check_seeds(device.download(inbox[:, : _HEADER.itemsize]), this.seed)
        self._expected_seed = this.seed + 1
        return inbox, np.array(list(zip(seeds, self._weights, strict=True)), SOURCE)

    def _blank_replies(self, this: Round) -> tuple[Buffer, Buffer, int]:
        """Room for all owners' replies, this rank's part of it, and their seed."""
        replies = device_of(this.out).empty(self._nbytes, BYTE)
        own = replies[self._spans[self._me]]
        own[: _HEADER.itemsize] = 0
        return replies, own, self._seed_of(-1, this.seed)

    def _share(self, this: Round, replies: Buffer, seed: int) -> Iterator[Wait]:
        """Swap replies with the other owners, and decode them all to `out`."""
        own = replies[self._spans[self._me]]
        yield self._start(
            device_of(replies),
            {self._ranks[i]: own for i in self._others},
            {self._ranks[i]: replies[self._spans[i]] for i in self._others},
        )
        for recipe, layout in self._all:
            codec = recipe.codec.for_reply()
            this.step.state.note(codec.decode(replies[None], one_source(seed), layout, this.out))

    def _start(self, device: Device, sends: dict[int, Buffer], receives: dict[int, Buffer]) -> Wait:
        if not self._transport.takes_short_messages:
            self.bytes_sent += sum(map(len, sends.values()))
            return self._transport.start_on(device, sends, receives)
        squeezed = Squeezed(self._transport)
        wait = squeezed.start_on(device, sends, receives)
        self.bytes_sent += squeezed.bytes_sent
        return wait

    def _check_seeds(self, stamps: Array, seed: int) -> None:
        for i in self._others:
            if (theirs := int(stamps[i].view(_HEADER)["seed"][0])) != seed:
                raise PeerError(
                    f"ranks disagree on the step: {theirs} on rank {self._ranks[i]}, {seed} on "
                    f"rank {self._ranks[self._me]}; load the hook's state on all ranks or on none"
                )
