"""Running a function on several ranks, each a process that cannot outlive its parent."""

import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from thinwire.errors import ThinwireError
from thinwire.harness.network import Machine


class RankError(ThinwireError):
    """A rank's process failed."""


@contextmanager
def run_ranks(machines: Sequence[Machine], target: str, *arguments: Any) -> Iterator[Iterator[Any]]:
    """Run the generator that `target` names ("module:function"); give what rank 0 yields.

    One rank runs on each entry of `machines`, with one thread, in torch.distributed's default
    group. Leaving the block stops them all.
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="thinwire-")))
        ranks = [_Rank(stack, number, machine, folder) for number, machine in enumerate(machines)]
        _sweep_if_orphaned(stack, [rank.pid for rank in ranks], folder)
        for rank in ranks:
            with suppress(ConnectionError):  # it has died already; _reports will say why
                rank.pipe.send((rank.number, len(ranks), folder / "store", target, arguments))
        yield _reports(ranks)


def _sweep_if_orphaned(stack: ExitStack, ranks: list[int], folder: Path) -> None:
    """Stop the ranks and remove their folder once this process has died, however it died.

    A thread in each rank could not: some of PyTorch's calls hold the GIL for minutes.
    """
    sweep = 'read _; kill -9 "$@"; rm -rf "$0"'
    sweeper = subprocess.Popen(
        ["sh", "-c", sweep, folder, *map(str, ranks)],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        process_group=0,  # out of reach of a signal to the whole job
    )
    stack.enter_context(sweeper)
    stack.callback(sweeper.kill)


class _Rank:
    """The parent's end of one rank."""

    def __init__(self, stack: ExitStack, number: int, machine: Machine, folder: Path) -> None:
        self.number = number
        self.pipe, theirs = Pipe()
        stack.enter_context(self.pipe)
        self._log = folder / f"{number}.log"
        environment = {
            **os.environ,
            "GLOO_SOCKET_IFNAME": machine.interface,
            "OMP_NUM_THREADS": "1",
            "THINWIRE_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*machine.enter, sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=environment,
            )
        self.pid = self._process.pid
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)

    def receive(self) -> tuple[str, Any]:
        try:
            kind, content = self.pipe.recv()
        except (EOFError, ConnectionError):
            code = self._process.wait()
            fate = f"was stopped ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
            output = self._log.read_text(errors="replace")
            raise RankError(f"rank {self.number} {fate}\n{output}".strip()) from None
        if kind == "error":
            raise RankError(f"rank {self.number} failed:\n{content}".strip())
        return kind, content


def _reports(ranks: list[_Rank]) -> Iterator[Any]:
    running = list(ranks)
    while running:
        ready = wait([rank.pipe for rank in running])
        for rank in [rank for rank in running if rank.pipe in ready]:
            kind, content = rank.receive()
            if kind == "done":
                running.remove(rank)
            else:
                yield content


def _serve(parent: Connection) -> None:
    """Be one rank. Its sockets stay open to the end, so peers never fail before the cause does."""
    rank, size, store, target, arguments = parent.recv()
    try:
        import torch.distributed as dist

        dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=size)
        for report in pkgutil.resolve_name(target)(*arguments):
            if rank == 0:
                parent.send(("report", report))
        parent.send(("done", None))
    except Exception:
        parent.send(("error", traceback.format_exc()))
    wait([parent])  # which sends nothing more
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    # With no core to spare, gloo's threads preempt one another, and a collective stalls for
    # milliseconds. A batch thread that wakes waits its turn. Only Linux has the policy.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _serve(Connection(int(sys.argv[1])))
