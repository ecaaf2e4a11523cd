"""This machine's network interfaces, and which of them leads to a host."""

import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

_FAMILIES = socket.AF_INET, socket.AF_INET6


def own_interfaces() -> dict[str, list[str]]:
    """The addresses of each that is up."""
    states = psutil.net_if_stats()
    return {
        name: [each.address for each in addresses if each.family in _FAMILIES]
        for name, addresses in psutil.net_if_addrs().items()
        if name not in states or states[name].isup
    }


def interface_towards(host: str, interfaces: Mapping[str, Sequence[str]]) -> str:
    """Its name, or nothing if there is no route."""
    return interface_of(_own_end_towards(host), interfaces)


def interface_of(address: str, interfaces: Mapping[str, Sequence[str]]) -> str:
    if address.startswith("127."):  # all of which belong to loopback, listed or not
        address = "127.0.0.1"
    return next((name for name, own in interfaces.items() if address in own), "")


def _own_end_towards(host: str) -> str:
    """Connecting a datagram socket looks up the route, and sends nothing."""
    with suppress(OSError):
        for family, *_, place in socket.getaddrinfo(host, 9, 0, socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as trial:
                trial.connect(place)
                return trial.getsockname()[0]
    return ""
