"""Machines behind slow links, built from Linux network namespaces without root.

Each machine has one link to a switch, and the kernel shapes it in both directions. A namespace
lives only as long as its processes, so nothing outlasts the caller, and the host's own interfaces
are out of reach.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from thinwire.errors import ThinwireError

_INTERFACE = "eth0"
_IDLE = ("sh", "-c", "echo ready && exec cat")


class ShapingError(ThinwireError):
    """This system does not let us build a shaped link."""


@dataclass(frozen=True)
class Machine:
    """Where a rank runs: the command that leads there, and the interface to talk through."""

    enter: Sequence[str]
    interface: str
    holder: int = 0  # if it is shaped, a process in its namespace
    port: tuple[int, str] = (0, "")  # likewise for the switch, and its port there


def this_machine() -> Machine:
    """The host itself, over loopback, at full speed."""
    return Machine((), socket.if_indextoname(1))


@contextmanager
def shaped_machines(count: int, mbit: float, round_trip: float = 0) -> Iterator[list[Machine]]:
    """`count` machines that each send and receive at most `mbit` Mbit/s, `round_trip` s apart."""
    # An idle link sends one burst for free, which flatters small payloads: allow just 1 ms.
    burst = max(round(mbit * 125), 3200)
    shape = f"root tbf rate {round(mbit * 1000)}kbit burst {burst} limit 16mb"
    with ExitStack() as stack:
        switch = stack.enter_context(_held_open("unshare", "--map-root-user", "--net", *_IDLE))
        _configure(switch, "ip link add name switch up type bridge")
        if round_trip:
            cables = Path(__file__).with_name("delay_line.py"), count, round_trip / 2
            stack.enter_context(
                _held_open(*_enter(switch), sys.executable, "-I", *map(str, cables))
            )
        machines = []
        for number in range(1, count + 1):
            machine = stack.enter_context(_held_open(*_enter(switch), "unshare", "--net", *_IDLE))
            cable = f"set dev end{number}" if round_trip else f"add port{number} type veth peer"
            _configure(
                switch,
                f"ip link {cable} name {_INTERFACE} netns {machine}",
                f"ip link set dev port{number} master switch up",
                f"tc qdisc add dev port{number} {shape}",
            )
            _configure(
                machine,
                "ip link set dev lo up",
                f"ip address add 192.0.2.{number}/24 dev {_INTERFACE}",
                f"ip link set dev {_INTERFACE} up",
                f"tc qdisc add dev {_INTERFACE} {shape}",
            )
            machines.append(
                Machine(_enter(machine), _INTERFACE, machine, (switch, f"port{number}"))
            )
        yield machines


def plug(machine: Machine, is_in: bool) -> None:
    """While a machine is not plugged in, its packets vanish without a sign."""
    switch, port = machine.port
    _configure(switch, f"ip link set dev {port} {'master switch' if is_in else 'nomaster'}")


def link_bytes(process: int | str = "self") -> tuple[int, int]:
    """The kernel's count of all that a process's shaped machine has received and sent."""
    table = Path(f"/proc/{process}/net/dev").read_text()
    counters = table.partition(f" {_INTERFACE}:")[2].split()
    return int(counters[0]), int(counters[8])


def link_bytes_sent() -> int:
    """All that the caller's shaped machine has sent, headers included."""
    return link_bytes()[1]


@contextmanager
def _held_open(*command: str) -> Iterator[int]:
    """The id of a process that holds something open until we close its input, or die."""
    with _start(*command) as holder:
        assert holder.stdout is not None
        # Until it says so, the process may still be in the host's namespace.
        if (answer := holder.stdout.readline().strip()) != "ready":
            raise ShapingError(answer or "unshare failed")
        yield holder.pid


def _enter(namespace: int) -> list[str]:
    return ["nsenter", f"--target={namespace}", "--user", "--net", "--preserve-credentials"]


def _configure(namespace: int, *commands: str) -> None:
    for command in commands:
        with _start(*_enter(namespace), *command.split()) as process:
            complaint = process.communicate()[0].strip()
        if process.returncode:
            raise ShapingError(f"`{command}` failed: {complaint}")


def _start(*command: str) -> subprocess.Popen[str]:
    # ip and tc live in sbin, which is on root's PATH only.
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**os.environ, "PATH": path},
        )
    except OSError as error:
        raise ShapingError(f"cannot run {command[0]}: {error.strerror}") from error
