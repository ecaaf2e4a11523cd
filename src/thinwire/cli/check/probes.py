"""What the ranks find out together, through torchrun's store until gloo is known to work."""

import dataclasses
import itertools
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from thinwire.cli.advise_probes import Link, measure_link
from thinwire.cli.check.facts import Facts, own_facts
from thinwire.collectives.agreement import name_ranks
from thinwire.errors import PeerError, ThinwireError

_CONNECTING_SECONDS = 5
_MOST_MACHINES_IN_PAIRS = 6  # beyond which each is measured against the first alone


class Findings(NamedTuple):
    facts: list[Facts]
    failures: list[dict[int, str]]  # why each rank could not connect to others
    links: dict[tuple[int, int], Link]


class Meeting:
    """The ranks of this job, and nobody else."""

    def __init__(self, first_host: str, patience: float) -> None:
        self._first_host, self._limit = first_host, timedelta(seconds=patience)
        try:
            store, self.rank, self.size = next(rendezvous("env://", timeout=self._limit))
        except (RuntimeError, ValueError) as error:
            raise ThinwireError(
                f"cannot reach torchrun's store on {first_host}: {error}\n"
                "Give torchrun an address of the first machine that all can reach."
            ) from None
        self._store = PrefixStore("thinwire check", store)

    def everyones(self, topic: str, value: object) -> list[Any]:
        self._store.set(f"{topic} {self.rank}", json.dumps(value))
        keys = [f"{topic} {rank}" for rank in range(self.size)]
        try:
            self._store.wait(keys, self._limit)
        except dist.DistStoreError:
            missing = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            raise ThinwireError(
                f"{name_ranks(missing)} did not answer in {self._limit.total_seconds():g} s; "
                "see what was printed there, and run the same command on every machine"
            ) from None
        return [json.loads(each) for each in self._store.multi_get(keys)]

    def connect(self) -> Findings:
        """Listen where gloo would, and try each machine's ranks there."""
        own = own_facts(self._first_host)
        with ExitStack() as stack:
            if own.address:
                family, *_, place = socket.getaddrinfo(own.address, 0, 0, socket.SOCK_STREAM)[0]
                listener = socket.create_server(place, family=family, backlog=self.size)
                own.port = stack.enter_context(listener).getsockname()[1]
            facts = [Facts(**each) for each in self.everyones("facts", dataclasses.asdict(own))]
            peers = [rank for rank, each in enumerate(facts) if may_be_tried(own, each)]
            with ThreadPoolExecutor(32) as threads:
                errors = [*threads.map(_connecting_error, (facts[rank] for rank in peers))]
            failures = self.everyones("failures", [*zip(peers, errors, strict=True)])
        return Findings(facts, [{r: why for r, why in each if why} for each in failures], {})

    def measure(self, facts: list[Facts]) -> dict[tuple[int, int], Link]:
        """Over gloo, between the first ranks of machines, one pair at a time."""
        machines = [each.machine for each in facts]
        firsts = sorted({*map(machines.index, machines)})
        pairs = [*itertools.combinations(firsts if firsts[1:] else range(min(self.size, 2)), 2)]
        if len(firsts) > _MOST_MACHINES_IN_PAIRS:
            pairs = pairs[: len(firsts) - 1]
        try:
            dist.init_process_group("gloo", None, self._limit, self.size, self.rank, self._store)
            links = {}
            for pair in pairs:
                group = dist.new_group([*pair], self._limit)
                own = measure_link(group) if self.rank in pair else None
                links[pair] = Link(*self.everyones(f"link {pair}", own)[pair[0]])
        except (PeerError, RuntimeError) as error:
            raise ThinwireError(
                f"small messages pass, but gloo fails: {error}\n"
                "Over a VPN this often means that the interface's MTU is too large."
            ) from None
        dist.destroy_process_group()
        return links

    def part(self) -> None:
        """torchrun stops all ranks when one fails, so none may end before all have printed."""
        with suppress(RuntimeError):  # the store may go with the first rank to leave
            self.everyones("done", None)


def may_be_tried(own: Facts, other: Facts) -> bool:
    """An address that leads back to this machine would reach something other than that rank."""
    is_ours = other.offers_loopback or any(
        other.address in each for each in own.interfaces.values()
    )
    return bool(other.address) and (own.machine == other.machine or not is_ours)


def _connecting_error(peer: Facts) -> str:
    try:
        socket.create_connection((peer.address, peer.port), _CONNECTING_SECONDS).close()
    except OSError as error:
        return (error.strerror or str(error)).lower()
    return ""
