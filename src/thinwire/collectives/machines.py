"""Which ranks share a machine, and so have no slow link between them."""

import os
import socket
import uuid
from pathlib import Path

import xxhash

from thinwire._kernels.cpu import pool
from thinwire.collectives.agreement import agree_and_share
from thinwire.collectives.transport import Transport


def find_machines(transport: Transport, call: str) -> tuple[int, ...]:
    """Each rank's machine, numbered in order of first appearance. All ranks must make `call`."""
    host, network, process = whereabouts()
    machine = transport.machine or os.environ.get("THINWIRE_MACHINE", "").strip() or network
    digests = b"".join(xxhash.xxh3_64_digest(os.fsencode(n)) for n in (host, machine, process))
    shared = agree_and_share(transport, {"call": call, "finding machines": True}, digests)
    hosts, machines, processes = shared.view("u8")[:, :3].T
    # Ranks that are threads of one process share one pool already.
    pool.share_machine(len(set(processes[hosts == hosts[transport.rank]])))
    numbers: dict[int, int] = {}
    return tuple(numbers.setdefault(name, len(numbers)) for name in machines.tolist())


def whereabouts() -> tuple[str, str, str]:
    """Names for this host, network namespace and process that no other host would give."""
    try:
        # Host names repeat, and containers change them; the boot id is the kernel's own.
        host = Path("/proc/sys/kernel/random/boot_id").read_text()
        network, pids = (Path("/proc/self/ns", kind).stat().st_ino for kind in ("net", "pid"))
    except OSError:  # not Linux, so no namespaces
        host, network, pids = f"{socket.gethostname()} {uuid.getnode()}", 0, 0
    return host, f"{host} {network}", f"{pids} {os.getpid()}"
