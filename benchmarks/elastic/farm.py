"""A Lighthouse and workers in real processes, and the mishaps that befall them."""

import contextlib
import ctypes
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import cloudpickle

from thinwire.harness.network import link_bytes, plug, shaped_machines, this_machine

context = multiprocessing.get_context("forkserver")
_LIFETIME = 3600  # seconds; no process outlives a parent that was killed by longer


class Worker:
    """`events` are what its function has yielded: dicts, to which the `time` is added."""

    def __init__(self, machine, function, arguments):
        self.machine, self.events, self.is_done, self.error = machine, [], False, None
        self.pipe, theirs = context.Pipe()
        call = cloudpickle.dumps((function, arguments))
        self.process = context.Process(target=_serve, args=(theirs, machine, call, {**os.environ}))
        self.process.start()
        theirs.close()

    def latest(self, key, default=None):
        return next((each[key] for each in reversed(self.events) if key in each), default)

    @property
    def steps(self):
        return self.latest("steps", 0)

    def kill(self):
        self.is_done = True
        self.process.kill()
        self.process.join()

    def freeze(self, is_frozen=True):
        os.kill(self.process.pid, signal.SIGSTOP if is_frozen else signal.SIGCONT)

    def cut_off(self, is_cut=True):
        plug(self.machine, not is_cut)

    def stall(self, is_stalled=True):
        """Stop its training, but not its other threads."""
        self.tell(("stall" if is_stalled else "go on", None))

    def tell(self, order):
        """It finds that in `orders()`."""
        self.pipe.send(order)

    def link_bytes(self):
        """What its machine has received and sent, as the kernel counts."""
        return link_bytes(self.machine.holder)


class Farm(contextlib.ExitStack):
    """With `mbit`, each of the `machines` is behind a shaped link, and so is the Lighthouse."""

    def __init__(
        self, machines=1, mbit=None, round_trip=0, heartbeat_timeout=1.0, join_timeout=0.1
    ):
        super().__init__()
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            multiprocessing.forkserver.ensure_running()  # Python 3.11 does not pass the path on
        self.workers, self.machines = [], [this_machine()] * (machines + 1)
        if mbit:
            self.machines = self.enter_context(shaped_machines(machines + 1, mbit, round_trip))
        self.host = f"192.0.2.{machines + 1}" if mbit else "127.0.0.1"
        self.lighthouse = self.start(-1, _lighthouse, self.host, heartbeat_timeout, join_timeout)
        self.until(lambda: self.lighthouse.events)
        self.url = f"http://{self.host}:{self.lighthouse.latest('port')}"

    def start(self, machine, function, *arguments):
        self.workers.append(worker := Worker(self.machines[machine], function, arguments))
        self.callback(worker.kill)
        return worker

    def until(self, is_reached, timeout=120, raising=True):
        """Gather events. A worker's exception is raised here, or else kept as its `error`."""
        deadline = time.monotonic() + timeout
        while not is_reached():
            if time.monotonic() > deadline:
                latest = [each.events[-1:] for each in self.workers if not each.is_done]
                raise TimeoutError(f"nothing came of {timeout} s; the latest events: {latest}")
            living = {each.pipe: each for each in self.workers if not each.is_done}
            for pipe in multiprocessing.connection.wait(living, 0.02):
                self._receive(living[pipe], raising)

    def _receive(self, worker, raising):
        try:
            kind, content = worker.pipe.recv()
        except (EOFError, ConnectionError):
            worker.process.join()
            kind, content = "error", f"the process ended with {worker.process.exitcode}"
        if kind == "event":
            worker.events.append(content)
            return
        worker.is_done, worker.error = True, content
        if content and raising:
            raise RuntimeError(f"a worker failed: {content}")

    def wait(self, seconds):
        end = time.monotonic() + seconds
        self.until(lambda: time.monotonic() > end, seconds + 60)

    def finish(self, *workers, **options):
        self.until(lambda: all(each.is_done for each in workers), **options)


_pipe = None


def orders():
    """In a worker: what it has been told since it last asked. After "stall" it waits for more."""
    is_stalled = False
    while is_stalled or _pipe.poll():
        yield (order := _pipe.recv())
        is_stalled = order[0] == "stall"


def _serve(pipe, machine, call, environment):
    global _pipe
    _pipe = pipe
    signal.alarm(_LIFETIME)
    os.environ.clear()
    os.environ.update(environment, THINWIRE_THREADS="1")
    for kind in ("user", "net") if machine.holder else ():
        with Path(f"/proc/{machine.holder}/ns/{kind}").open() as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), 0):
                raise OSError(f"cannot enter the machine's {kind} namespace")
    import torch

    torch.set_num_threads(1)
    try:
        function, arguments = cloudpickle.loads(call)
        for event in function(*arguments):
            pipe.send(("event", event | {"time": time.monotonic()}))
        pipe.send(("end", None))
    except Exception:
        pipe.send(("end", traceback.format_exc()))


def _lighthouse(host, heartbeat_timeout, join_timeout):
    from torchft.coordination import LighthouseServer

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # it logs each quorum
    join, heartbeat = round(1e3 * join_timeout), round(1e3 * heartbeat_timeout)
    server = LighthouseServer(f"{host}:0", 1, join, heartbeat_timeout_ms=heartbeat)
    yield {"port": server.address().rpartition(":")[2]}
    _pipe.poll(None)
