"""From what the ranks found to what a person should change."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterator

from thinwire.cli.check.facts import Facts
from thinwire.cli.check.probes import Findings, may_be_tried
from thinwire.collectives.agreement import name_ranks
from thinwire.collectives.link import FAR


def obstacles(findings: Findings) -> list[str]:
    """What will stop training. Ranks with the same trouble share a sentence."""
    facts, troubled = findings.facts, defaultdict(list)
    for rank in range(len(facts)):
        for trouble in _troubles(rank, findings):
            troubled[trouble].append(rank)
    found = [f"{name_ranks(ranks).capitalize()}: {trouble}" for trouble, ranks in troubled.items()]
    if len({":" in each.address for each in facts if each.address}) > 1:
        found.append(
            "Some ranks offer IPv4 and some IPv6, which gloo refuses. Choose interfaces alike."
        )
    if differences := _differences(facts, "thinwire"):
        found.append(f"{differences}. Install the same release on every machine.")
    return found


def _troubles(rank: int, findings: Findings) -> Iterator[str]:
    own, remedy = findings.facts[rank], _remedy(findings.facts[rank])
    if not own.address:
        yield f"GLOO_SOCKET_IFNAME is {own.chosen!r}, but no such interface is up. {remedy}"
    elif blind := [i for i, each in enumerate(findings.facts) if not may_be_tried(each, own)]:
        kind = "a loopback address" if own.offers_loopback else "an address that is theirs too"
        yield (
            f"{name_ranks(blind)} cannot reach {own.address} on {own.host}, as it is {kind}. "
            f"{remedy}"
        )
    callers = defaultdict(list)
    for caller, failures in enumerate(findings.failures):
        if rank in failures:
            callers[failures[rank]].append(caller)
    for why, ranks in callers.items():
        advice = "" if _better_interface(own) == own.interface else f"{remedy} "
        yield (
            f"{name_ranks(ranks)} cannot connect to {own.address} on {own.host}: {why}. "
            f"{advice}A firewall must let the other machines reach any TCP port. "
            "Behind NAT, use a VPN."
        )


def _usable_interfaces(own: Facts) -> list[str]:
    return [
        name
        for name, addresses in own.interfaces.items()
        if addresses and not ipaddress.ip_address(addresses[0]).is_loopback
    ]


def _better_interface(own: Facts) -> str:
    usable = _usable_interfaces(own)
    return (
        own.towards_first if own.towards_first in usable else usable[0] if len(usable) == 1 else ""
    )


def _remedy(own: Facts) -> str:
    if name := _better_interface(own):
        return f"Set GLOO_SOCKET_IFNAME={name} there, and for GPUs NCCL_SOCKET_IFNAME={name}."
    choices = ", ".join(f"{name} ({own.interfaces[name][0]})" for name in _usable_interfaces(own))
    if not choices:
        return "That machine has no other interface; connect it to the others' network or VPN."
    return f"Set GLOO_SOCKET_IFNAME there to the one that the others can reach: {choices}."


def _differences(facts: list[Facts], package: str) -> str:
    users = defaultdict(list)
    for rank, each in enumerate(facts):
        users[each.versions[package]].append(rank)
    listed = ", ".join(f"{release} on {name_ranks(ranks)}" for release, ranks in users.items())
    return f"The versions of {package} differ: {listed}" if len(users) > 1 else ""


def hints(findings: Findings) -> list[str]:
    """What may spoil or slow training."""
    facts = findings.facts
    found = [
        f"{differences}. That often works, but is untested."
        for package in ("PyTorch", "Python")
        if (differences := _differences(facts, package))
    ]
    if len({each.machine for each in facts}) == 1:
        found.append("All ranks are on one machine, so no link between machines was checked.")
    slow = [rank for rank, each in enumerate(facts) if each.restarts_slowly]
    if slow and any(link.round_trip >= FAR for link in findings.links.values()):
        found.append(
            f"On {name_ranks(slow)}, TCP starts slowly again after each pause, which can cost long "
            "steps several round trips. Run: sysctl -w net.ipv4.tcp_slow_start_after_idle=0"
        )
    return found
