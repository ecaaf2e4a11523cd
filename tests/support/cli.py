"""For the command line's tests: systems that can or cannot shape links, and work for ranks."""

import ctypes
import os
import signal
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

from thinwire.cli.advise_probes import measure_link
from thinwire.harness.network import link_bytes_sent

_PROBE = "ip link add name a type veth && tc qdisc add dev a root tbf rate 1mbit burst 9k limit 9k"
needs_shaping = pytest.mark.skipif(
    subprocess.call(f"PATH=$PATH:/usr/sbin unshare -rn sh -c '{_PROBE}'", shell=True) != 0,
    reason="this system gives no network namespace with a shaped link",
)

needs_latency = pytest.mark.skipif(
    needs_shaping.args[0] or not os.access("/dev/net/tun", os.W_OK),
    reason="latency needs a shaped link and /dev/net/tun",
)


def refuse(tool, folder, monkeypatch):
    """Shadow a tool with one that fails, as it does in a locked-down container."""
    (folder / tool).write_text(f"#!/bin/sh\necho '{tool}: not permitted' >&2\nexit 1\n")
    (folder / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


def send_to_rank_0_then_back(nbytes):
    """Yield the seconds and rank 0's bytes for a gather, then for a scatter."""
    own = torch.zeros(nbytes, dtype=torch.uint8)
    parts = [own.clone() for _ in range(dist.get_world_size())] if dist.get_rank() == 0 else None
    for collective in (dist.gather, dist.scatter):
        before, start = link_bytes_sent(), time.perf_counter()
        dist.barrier()
        collective(own, parts, 0)
        dist.barrier()
        yield time.perf_counter() - start, link_bytes_sent() - before


def fail_on_rank_1(how):
    """Rank 0 is left waiting for its peer."""
    if dist.get_rank() == 1:
        if how == "raise":
            raise ValueError("out of luck")
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
    yield


def report_link():
    yield measure_link()


def hold_the_gil():
    """As PyTorch's FileStore does, for five minutes, if its folder is gone."""
    yield
    ctypes.PyDLL(None).sleep(3600)
