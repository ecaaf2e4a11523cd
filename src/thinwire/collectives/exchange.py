"""The two halves of a compressed mean in a team of ranks, each of which owns a portion.

1. Scatter: each rank encodes all its values, and sends each owner that owner's portion.
2. Gather: each owner encodes the mean of what it received, and sends that to every rank.

A rank so sends under two payloads, however many ranks there are. Everyone decodes the same bytes,
the owners too, and ends with the same bits.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thinwire._kernels.cpu.mixing import GOLDEN_GAMMA
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BYTE, Array, Buffer, DType
from thinwire._kernels.layout import SOURCE, Layout, one_source, starts_of
from thinwire.codecs.plan import Plan, Run
from thinwire.codecs.recipe import UNCOMPRESSED, Policy, Recipe
from thinwire.collectives.boxes import Box, Parts, Ring
from thinwire.collectives.team import Team
from thinwire.collectives.transport import Wait
from thinwire.errors import PeerError

# A message begins with zeros, which `squeeze` needs, and with its seed: under another, its payload
# would decode to noise.
_HEADER = struct.Struct("<8xQ")
# Up to this much padding, as a share and in bytes, is worth the backend's own reduce-scatter.
_PADDING_SHARE, _PADDING_BYTES = 1 / 4, 1 << 20


class _Coded(NamedTuple):
    """The segments that have one recipe."""

    recipe: Recipe
    reply: Recipe
    layout: Layout

    def seed_of(self, sender: int, run: Run) -> int:
        """Under seeds of their own, the senders' errors are independent and average out."""
        return (run.seed * GOLDEN_GAMMA + (0 if self.recipe.codec.shares_seed else sender)) % 2**64

    def reply_seed(self, run: Run) -> int:
        return (run.seed * GOLDEN_GAMMA - (not self.recipe.codec.reply_shares_seed)) % 2**64


class Exchange:
    """Who sends which bytes to whom; worked out once, and used every step."""

    def __init__(
        self,
        team: Team,
        ring: Ring,
        portions: Sequence[Array],
        policy: Policy,
        dtype: DType,
        homes: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """`portions` has each rank's segments; or just one table, which every rank then owns.

        Each member of the team speaks for the ranks of one of the `homes`, or else for itself.
        """
        self._homes = homes or [[rank] for rank in team.ranks]
        self._team, self._ring, self._policy, self._dtype = team, ring, policy, dtype
        size, self._has_owners = len(team.ranks), len(portions) > 1

        tables = [self._message(portion) for portion in portions]
        lengths = team.padded(np.array([_HEADER.size + t["nbytes"].sum() for t in tables]))
        self._backend_averages = (
            team.can_average
            and policy.recipe == UNCOMPRESSED.recipe
            and homes is None
            and size * lengths.max() <= (1 + _PADDING_SHARE) * lengths.sum() + _PADDING_BYTES
        )
        if self._backend_averages:
            lengths[:] = lengths.max()
        starts, own = starts_of(lengths), team.me * self._has_owners
        self._own = self._by_recipe(tables[own])
        for table, start in zip(tables, starts, strict=True):
            table["offset"] += start
        self._all = self._by_recipe(np.concatenate(tables))
        self._outbox = Parts(lengths.tolist(), own)
        self._inbox = Parts([int(lengths[own])] * size, team.me)
        self._header_places = starts[:, None] + np.arange(_HEADER.size)
        self._expected_seed: int | None = None

        # Each use writes its seeds into these.
        self._sources, self._one_source = np.zeros(size, SOURCE), one_source(0).copy()
        self._sources["weight"] = [*map(len, self._homes)]
        self._seeds, self._one_seed = self._sources["seed"], self._one_source["seed"]
        self._senders = np.arange(size, dtype=np.uint64)
        share = float(self._sources["weight"][team.me] / self._sources["weight"].sum())
        self._slots = {slot: share for c in self._all for slot in c.recipe.slots(c.layout)}

    def _message(self, portion: Array) -> Array:
        table = portion.copy()
        for recipe, chosen in self._policy.divide(table):
            table["row"][chosen] *= recipe.codec.needs_row_mask
            table["nbytes"][chosen] = recipe.codec.sizes(table[chosen], self._dtype)
        table["offset"] = _HEADER.size + starts_of(table["nbytes"])
        return table

    def _by_recipe(self, table: Array) -> list[_Coded]:
        return [
            _Coded(recipe, recipe.for_reply(), Layout(table[chosen], self._dtype, True))
            for recipe, chosen in self._policy.divide(table)
        ]

    def scatter(self) -> Plan:
        """Write the mean of this rank's portion to `out`, where later stages then read."""
        if self._backend_averages:
            return Plan([[self._send_to_backend], [self._take_from_backend]])
        return Plan([[self._send], [self._average]], self._slots)

    def gather(self) -> Plan:
        """Replace `out`, in which each owner holds its own portion, by what they all send."""
        return Plan([[self._send_own], [self._take_replies]])

    def mean(self) -> Plan:
        """Both halves at once, so that a codec may go straight from the payloads to its reply."""
        slots = self._slots | {slot: 1.0 for c in self._own for slot in c.reply.slots(c.layout)}
        return Plan([[self._send], [self._reply], [self._take_replies]], slots)

    def _encode(self, run: Run, messages: Buffer) -> None:
        for coded in self._all:
            seed = coded.seed_of(self._team.me, run)
            coded.recipe.encode(run.values, coded.layout, messages, seed, run.step)

    def _note(self, run: Run, started: Wait) -> None:
        run.messages[self], run.is_far = started, self._team.is_far

    def _send_to_backend(self, run: Run) -> None:
        if run.weights is not None:
            return self._send(run)
        box = run.held[self] = self._ring.take(device_of(run.values), self._outbox)
        self._encode(run, box.whole)
        self._note(run, self._team.average(box, self._dtype))

    def _take_from_backend(self, run: Run) -> None:
        if run.weights is not None:
            return self._average(run)
        run.wait(self)
        box, run.values = run.held.pop(self), run.out
        for recipe, _, layout in self._own:
            finite = recipe.codec.decode(box.own_as_row, self._one_source, layout, run.out)
            run.step.state.note(finite)
        self._ring.give_back(box)

    def _send(self, run: Run) -> None:
        device = device_of(run.values)
        inbox = self._ring.take(device, self._inbox)
        outbox = self._ring.take(device, self._outbox) if self._has_owners else None
        messages = outbox.whole if outbox else inbox.own
        self._encode(run, messages)
        header = None
        if run.checks_seed or not self._team.transport.reaches_devices:
            header = _HEADER.pack(run.seed)
            messages[device.table(self._header_places)] = device.put(np.frombuffer(header, BYTE))
        run.held[self] = inbox, outbox, header
        self._note(run, self._team.deal(outbox, inbox) if outbox else self._team.share(inbox))

    def _receive(self, run: Run) -> Box:
        """Every rank's payload for this rank's portion."""
        run.wait(self)
        inbox, outbox, header = run.held.pop(self)
        if outbox:
            self._ring.give_back(outbox)
        if header:
            # Looking would stall a GPU. After one look, a seed that rose by one still agrees.
            if (device := device_of(inbox.whole)).is_host or run.seed != self._expected_seed:
                self._check_seeds(device.download(inbox.rows[:, : _HEADER.size]).tobytes(), header)
            self._expected_seed = run.seed + 1
        return inbox

    def _check_seeds(self, headers: bytes, own: bytes) -> None:
        ranks = self._team.ranks
        if headers != own * len(ranks):
            seeds = [seed for (seed,) in _HEADER.iter_unpack(headers)]
            me = self._team.me
            other = next(i for i, seed in enumerate(seeds) if seed != seeds[me])
            raise PeerError(
                f"ranks disagree on the step: {seeds[other]} on rank {ranks[other]}, {seeds[me]} "
                f"on rank {ranks[me]}; load the hook's state on all ranks or on none"
            )

    def _sources_of(self, coded: _Coded, run: Run) -> Array:
        if coded.recipe.codec.shares_seed:
            self._seeds.fill(coded.seed_of(0, run))
        elif coded.recipe.codec.is_random:
            np.add(self._senders, coded.seed_of(0, run), self._seeds)
        if run.weights is None:
            return self._sources
        sources, weights = (
            self._sources.copy(),
            [run.weights[[*each]].sum() for each in self._homes],
        )
        sources["weight"] = weights if any(weights) else 1
        return sources

    def _average(self, run: Run) -> None:
        inbox, run.values = self._receive(run), run.out
        for coded in self._own:
            sources, decode = self._sources_of(coded, run), coded.recipe.codec.decode
            run.step.state.note(decode(inbox.rows, sources, coded.layout, run.out))
        self._ring.give_back(inbox)

    def _reply(self, run: Run) -> None:
        inbox, replies, note = self._receive(run), self._blank_replies(run), run.step.state.note
        for coded in self._own:
            codec, layout, seed = coded.recipe.codec, coded.layout, coded.reply_seed(run)
            arguments = inbox.rows, self._sources_of(coded, run), layout, run.out
            if coded.reply.transforms:
                note(codec.decode(*arguments))
                coded.reply.encode(run.out, layout, replies.own, seed, run.step, inbox.rows)
            else:
                note(codec.reply(*arguments, replies.own, seed))
        self._ring.give_back(inbox)
        self._note(run, self._team.share(replies))

    def _send_own(self, run: Run) -> None:
        replies = self._blank_replies(run)
        for coded in self._own:
            coded.reply.codec.encode(run.out, coded.layout, replies.own, coded.reply_seed(run))
        self._note(run, self._team.share(replies))

    def _blank_replies(self, run: Run) -> Box:
        replies = run.held[self] = self._ring.take(device_of(run.out), self._outbox)
        if not self._team.transport.reaches_devices:
            replies.own[: _HEADER.size] = 0
        return replies

    def _take_replies(self, run: Run) -> None:
        run.wait(self)
        replies = run.held.pop(self)
        for coded in self._all:
            self._one_seed[0], decode = coded.reply_seed(run), coded.reply.codec.decode
            finite = decode(replies.whole_as_row, self._one_source, coded.layout, run.out)
            run.step.state.note(finite)
        self._ring.give_back(replies)
