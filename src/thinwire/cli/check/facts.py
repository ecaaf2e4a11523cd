"""What one rank knows of itself: its versions, and the address that gloo will offer its peers."""

import ipaddress
import os
import platform
import socket
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from thinwire.collectives.interfaces import interface_of, interface_towards, own_interfaces
from thinwire.collectives.machines import whereabouts


@dataclass
class Facts:
    host: str
    machine: str  # the same for ranks that share their interfaces
    versions: dict[str, str]
    interfaces: dict[str, list[str]]  # those that are up, with their addresses
    chosen: str  # GLOO_SOCKET_IFNAME
    address: str  # that gloo will offer; none if the chosen interface has none
    towards_first: str  # the interface that leads to torchrun's first machine
    restarts_slowly: bool  # TCP, after a pause
    port: int = 0  # on which the rank listens for the check

    @property
    def interface(self) -> str:
        return interface_of(self.address, self.interfaces)

    @property
    def offers_loopback(self) -> bool:
        return bool(self.address) and ipaddress.ip_address(self.address).is_loopback


def own_facts(first_host: str) -> Facts:
    interfaces = own_interfaces()
    chosen = os.environ.get("GLOO_SOCKET_IFNAME", "")
    offers = interfaces.get(chosen.partition(",")[0], []) if chosen else _offers_by_host_name()
    versions = {"thinwire": version("thinwire"), "PyTorch": version("torch")}
    restart = Path("/proc/sys/net/ipv4/tcp_slow_start_after_idle")
    return Facts(
        host=socket.gethostname(),
        machine=whereabouts()[1],
        versions=versions | {"Python": platform.python_version()},
        interfaces=interfaces,
        chosen=chosen,
        address=next(iter(offers), ""),
        towards_first=interface_towards(first_host, interfaces),
        restarts_slowly=restart.exists() and restart.read_text().strip() == "1",
    )


def _offers_by_host_name() -> list[str]:
    """Gloo takes the first address of the host's name that it can bind, or else loopback."""
    with suppress(OSError):
        for family, *_, place in socket.getaddrinfo(socket.gethostname(), 0, 0, socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family) as trial:
                trial.bind(place)
                return [str(place[0])]
    return ["127.0.0.1"]
