"""The threads that kernels run on.

Numba's own threading layers abort on concurrent calls or break after `fork`. Kernels release the
GIL instead, and plain threads run them.
"""

import operator
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import numpy as np

# Waking a thread costs about as much as streaming this many bytes.
MIN_BYTES_PER_THREAD = 1 << 20

# How torchrun, Open MPI and MPICH report the number of ranks on this machine.
_LOCAL_RANKS_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def _count_from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"{name} must be a whole number of at least 1, not {text!r}")
    return int(text) if text else None


_cores = os.cpu_count() or 1
_chosen_threads = _count_from_environment("THINWIRE_THREADS")
_local_ranks = max(_count_from_environment(name) or 1 for name in _LOCAL_RANKS_VARIABLES)


def set_threads(n: int | None) -> None:
    """Use at most `n` threads per call. `None` divides the cores among this machine's ranks."""
    global _chosen_threads
    if n is not None and operator.index(n) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    _chosen_threads = n
    calls[0] += 1


def share_machine(ranks: int) -> None:
    """Note that at least `ranks` processes compete for this machine's cores."""
    global _local_ranks
    _local_ranks = max(_local_ranks, ranks)


def thread_count() -> int:
    """The most threads that one call may use, the caller's included."""
    if _chosen_threads is not None:
        return _chosen_threads
    # A launcher may already have pinned each rank to its share.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _cores
    return max(1, min(allowed, _cores // _local_ranks))


class _Share:
    """One thread's part of a call. Whoever comes first runs it, and the other waits for it."""

    def __init__(self, kernel: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._call: tuple[Callable[..., Any], tuple[Any, ...]] | None = (kernel, arguments)
        self._lock = threading.Lock()
        self.result: Any = None
        self.error: Exception | None = None

    def finish(self, wait: bool) -> None:
        if not self._lock.acquire(blocking=wait):
            return
        try:
            call, self._call = self._call, None
            if call is not None:
                self.result = call[0](*call[1])
        except Exception as error:
            self.error = error
        finally:
            self._lock.release()


class _Workers:
    """Daemon threads: an executor would refuse work once the main thread has begun to exit."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._queue: SimpleQueue[_Share] = SimpleQueue()
        self._started = 0
        self._lock = threading.Lock()

    def offer(self, shares: list[_Share]) -> None:
        with self._lock:
            while self._started < len(shares):
                threading.Thread(target=self._serve, name="thinwire", daemon=True).start()
                self._started += 1
        for share in shares:
            self._queue.put(share)

    def _serve(self) -> None:
        while True:
            self._queue.get().finish(wait=False)


_workers = _Workers()
# Counts calls of `run` that wanted help, and of `set_threads`. Threads that linger then make way.
calls = np.zeros(1, np.int64)
os.register_at_fork(after_in_child=_workers.forget)


def start(threads: int, kernel: Callable[..., Any], *arguments: Any) -> None:
    """Call `kernel(*arguments)` on some of the pool's threads, and do not wait for them."""
    _workers.offer([_Share(kernel, arguments) for _ in range(threads)])


def run(kernel: Callable[..., Any], tasks: int, nbytes: int, *arguments: Any) -> list[Any]:
    """Call `kernel(*arguments, first, last)` on ranges that cover `tasks`; list the results.

    `nbytes` is the size of the whole job, and decides how many threads are worth waking. What a
    task computes must not depend on the range that it falls in.
    """
    threads = min(tasks, nbytes // MIN_BYTES_PER_THREAD)
    if threads < 2 or (threads := min(threads, thread_count())) < 2:
        return [kernel(*arguments, 0, tasks)]
    shares = [
        _Share(kernel, (*arguments, tasks * i // threads, tasks * (i + 1) // threads))
        for i in range(threads)
    ]
    _workers.offer(shares[1:])
    calls[0] += 1
    for wait in (False, True):
        for share in shares:
            share.finish(wait)
    for share in shares:
        if share.error is not None:
            raise share.error
    return [share.result for share in shares]
