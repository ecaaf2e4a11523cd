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
from thinwire.codecs.policy import UNCOMPRESSED, Policy
from thinwire.codecs.recipe import Recipe, Step
from thinwire.collectives.boxes import Box, NoRing, Parts, Ring
from thinwire.collectives.team import Team
from thinwire.collectives.transport import Wait
from thinwire.errors import PeerError

# A scattered message carries its seed: under another, its payload would decode to noise.
_HEADER = np.dtype([("zero", "<u8"), ("seed", "<u8")])
_HEADERS_PER_UPLOAD = 1024
# Up to this much padding, as a share and in bytes, is worth the backend's own reduce-scatter.
_PADDING_SHARE, _PADDING_BYTES = 1 / 4, 1 << 20
_NO_RING = NoRing()


class _Headers(NamedTuple):
    device: Device
    first: int  # the seed in the first row
    rows: Buffer
    places: Buffer  # of each message's header in the outbox


class Round(NamedTuple):
    """One use of an exchange. `values` and `out` are flat, and may be the same array."""

    values: Buffer
    out: Buffer
    seed: int
    step: Step
    # These two matter only where messages go from GPU to GPU.
    ring: Ring = _NO_RING
    checks_seed: bool = False  # once in a step is enough


class Exchange:
    """Who sends which bytes to whom; worked out once, and used every step."""

    def __init__(
        self,
        team: Team,
        shards: Sequence[Array],
        policy: Policy,
        dtype: DType,
        weights: Sequence[int] | None = None,
    ) -> None:
        """`shards` has each rank's segments; or just one table, which every rank then averages."""
        self._team, self._policy, self._dtype = team, policy, dtype
        self._me, size = team.me, len(team.ranks)
        self._has_owners, self._on_devices = len(shards) > 1, team.transport.reaches_devices

        tables = [self._message(shard) for shard in shards]
        lengths = team.padded(np.array([_HEADER.itemsize + t["nbytes"].sum() for t in tables]))
        self._backend_averages = (
            team.can_average
            and policy.recipe == UNCOMPRESSED.recipe
            and weights is None
            and size * lengths.max() <= (1 + _PADDING_SHARE) * lengths.sum() + _PADDING_BYTES
        )
        if self._backend_averages:
            lengths[:] = lengths.max()
        starts, own = starts_of(lengths), self._me * self._has_owners
        self._own = self._layouts(tables[own])
        for table, start in zip(tables, starts, strict=True):
            table["offset"] += start
        self._all = self._layouts(np.concatenate(tables))
        self._outbox = Parts(lengths.tolist(), own)
        self._inbox = Parts([int(lengths[own])] * size, self._me)

        # Senders' errors are independent, and average out.
        self._seed_step = 0 if policy.recipe.codec.shares_seed else 1
        self._seed_steps = np.arange(size, dtype=np.uint64) * self._seed_step
        # Each use writes its seeds into these.
        self._sources, self._one_source = np.empty(size, SOURCE), one_source(0)
        self._sources["weight"] = weights or 1
        self._seeds, self._one_seed = self._sources["seed"], self._one_source["seed"]
        self._header_places = starts[:, None] + np.arange(_HEADER.itemsize)
        self._headers: _Headers | None = None
        self._expected_seed: int | None = None

    @property
    def bytes_sent(self) -> int:
        """Since the last scatter began."""
        return self._team.bytes_sent

    def _message(self, shard: Array) -> Array:
        table = shard.copy()
        for recipe, chosen in self._policy.divide(table):
            table["row"][chosen] *= recipe.codec.needs_row_mask
            table["nbytes"][chosen] = recipe.codec.sizes(table[chosen], self._dtype)
        table["offset"] = _HEADER.itemsize + starts_of(table["nbytes"])
        return table

    def _layouts(self, table: Array) -> list[tuple[Recipe, Layout]]:
        return [
            (recipe, Layout(table[chosen], self._dtype, between_ranks=True))
            for recipe, chosen in self._policy.divide(table)
        ]

    def _seed_of(self, sender: int, seed: int) -> int:
        """The reply's sender is -1."""
        return (seed * GOLDEN_GAMMA + sender * self._seed_step) % 2**64

    def scatter(self, this: Round) -> Iterator[Wait]:
        """Write the mean of this rank's segments to `out`."""
        ring = this.ring if self._on_devices else _NO_RING
        if self._backend_averages:
            box = ring.take(device_of(this.values), self._outbox)
            self._encode(this, box.whole)
            yield self._team.average(box, self._dtype)
            payloads, sources = box.own_as_row, self._one_source
        else:
            box = yield from self._send_to_owners(this, ring)
            payloads, sources = box.rows, self._sources
        for recipe, layout in self._own:
            this.step.state.note(recipe.codec.decode(payloads, sources, layout, this.out))
        ring.give_back(box)

    def gather(self, this: Round) -> Iterator[Wait]:
        """Replace `out`, in which each owner holds its own segments, by what they all send."""
        ring = this.ring if self._on_devices else _NO_RING
        replies, seed = self._blank_replies(this, ring)
        for recipe, layout in self._own:
            recipe.codec.for_reply().encode(this.out, layout, replies.own, seed)
        yield self._team.share(replies)
        self._decode_replies(this, replies, seed)
        ring.give_back(replies)

    def mean(self, this: Round) -> Iterator[Wait]:
        """Both halves at once, so that a codec may go straight from the payloads to its reply."""
        if not self._has_owners:
            yield from self.scatter(this)
            return
        ring = this.ring if self._on_devices else _NO_RING
        inbox = yield from self._send_to_owners(this, ring)
        replies, seed = self._blank_replies(this, ring)
        for recipe, layout in self._own:
            recipe.reply(inbox.rows, self._sources, layout, this.out, replies.own, seed, this.step)
        ring.give_back(inbox)
        del inbox
        yield self._team.share(replies)
        self._decode_replies(this, replies, seed)
        ring.give_back(replies)

    def _send_to_owners(self, this: Round, ring: Ring) -> Generator[Wait, None, Box]:
        """Return every rank's payload for this rank's segments, and put their seeds in place."""
        device = device_of(this.values)
        inbox = ring.take(device, self._inbox)
        outbox = ring.take(device, self._outbox) if self._has_owners else None
        messages = outbox.whole if outbox else inbox.own
        self._encode(this, messages)
        has_headers = this.checks_seed or not self._on_devices
        if has_headers:
            self._write_headers(device, messages, this.seed)
        if outbox:
            yield self._team.deal(outbox, inbox)
            ring.give_back(outbox)
        else:
            yield self._team.share(inbox)

        if has_headers:
            # Looking would stall a GPU. Ranks that agreed and then all counted on still agree.
            if device.is_host or this.seed != self._expected_seed:
                self._check_seeds(device.download(inbox.rows[:, : _HEADER.itemsize]), this.seed)
            self._expected_seed = this.seed + 1
        np.add(self._seed_steps, self._seed_of(0, this.seed), self._seeds)
        return inbox

    def _encode(self, this: Round, messages: Buffer) -> None:
        self._team.bytes_sent, seed = 0, self._seed_of(self._me, this.seed)
        for recipe, layout in self._all:
            recipe.encode(this.values, layout, messages, seed, this.step)

    def _blank_replies(self, this: Round, ring: Ring) -> tuple[Box, int]:
        """Room for all owners' replies, and their seed."""
        replies = ring.take(device_of(this.out), self._outbox)
        if not self._on_devices:
            replies.own[: _HEADER.itemsize] = 0
        return replies, self._seed_of(-1, this.seed)

    def _decode_replies(self, this: Round, replies: Box, seed: int) -> None:
        self._one_seed[0] = seed
        for recipe, layout in self._all:
            decode = recipe.codec.for_reply().decode
            this.step.state.note(decode(replies.whole_as_row, self._one_source, layout, this.out))

    def _write_headers(self, device: Device, outbox: Buffer, seed: int) -> None:
        """A GPU is given the headers of many steps at once."""
        known = self._headers
        if not (known and known.device is device and 0 <= seed - known.first < len(known.rows)):
            rows = np.zeros(1 if device.is_host else _HEADERS_PER_UPLOAD, _HEADER)
            rows["seed"] = np.arange(len(rows), dtype=np.uint64) + seed
            on_device = device.put(rows.view(BYTE).reshape(len(rows), -1))
            known = self._headers = _Headers(
                device, seed, on_device, device.table(self._header_places)
            )
        outbox[known.places] = known.rows[seed - known.first]

    def _check_seeds(self, headers: Array, seed: int) -> None:
        ranks = self._team.ranks
        for rank, theirs in zip(
            ranks, headers.copy().view(_HEADER)["seed"][:, 0].tolist(), strict=True
        ):
            if theirs != seed:
                raise PeerError(
                    f"ranks disagree on the step: {theirs} on rank {rank}, {seed} on "
                    f"rank {ranks[self._me]}; load the hook's state on all ranks or on none"
                )
