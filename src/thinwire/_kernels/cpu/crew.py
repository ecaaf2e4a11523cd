"""Sharing kernel calls that take only microseconds among the pool's threads.

Waking a thread and passing it the GIL takes longer than such a call. So threads that have helped
linger a moment outside Python, watching a board on which the next call is posted. The caller takes
whatever shares are left, and so never waits for a thread that has not started one.

Neither this nor `pool.run` can replace the other. On two cores, the row maxima of 1 MiB take 22 us
here, 42 through `pool.run` and 30 on one thread; of 4 MiB, 64, 85 and 102. But only `pool.run` can
share a Python function, such as a sort's steps or NumPy's copies.
"""

import functools
import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from numba import int64
from numba.core import config, types

from thinwire._kernels.cpu import calls, pool
from thinwire._kernels.cpu.addresses import WORD, number_in
from thinwire._kernels.cpu.calls import ARGUMENTS, END, ENTRY, SAFE, SHARES, SLOTS, TASKS, WORDS
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, reads, unchecked, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, stack_array, traced
from thinwire._kernels.dtypes import Array

# Passing a share to a thread that lingers costs about as much as streaming this many bytes.
MIN_BYTES_PER_THREAD = 96 << 10
# A job below this is not worth writing down for one call, or waking a thread for.
LONG_JOB = 1 << 20
STACK_SCRATCH = 1 << 15  # bytes
NO_SLOTS = (0,) * (SLOTS - 1)
_CLOSE = 100e-6  # seconds between short jobs, below which more of them are to be expected
_LINGER = 150  # yields: a few tenths of a millisecond
_LOOKS = 4096  # at the board between two yields, each of which is deaf for up to a microsecond

# A thread reads the call's row only after claiming a share, while its caller must wait.
_UNCLAIMED, _UNFINISHED, _LINGERING, _THREADS, _IN_USE, _FLAGS, _ROW = range(7)
board = np.zeros(8, np.int64)
os.register_at_fork(after_in_child=functools.partial(board.fill, 0))
_last_alone = 0.0  # when a short job last found no thread lingering

# While a program is recorded, this is offered each call, and says whether it takes it.
recorder: ContextVar[Callable[..., bool] | None] = ContextVar("recorder", default=None)

_yield = types.ExternalFunction("sched_yield", types.int32())
_new_scratch = stack_array(np.uint8, STACK_SCRATCH)
_new_row, _new_slots = stack_array(np.int64, WORDS), stack_array(np.int64, SLOTS)


def _atomic(operation: str) -> Kernel:
    @traced
    def apply(board: Memory, at: Vector, value: Vector) -> Vector:
        return board.atomic(operation, at, value)

    return apply


_add, _or, _exchange = map(_atomic, ("add", "or", "xchg"))


@traced
def _peek(board: Memory, at: Vector) -> Vector:
    pointer = board.builder.gep(board.array.data, [at.value])
    return at.holding(board.builder.load_atomic(pointer, "acquire", 8))


@traced
def _word_at(row: Vector, at: Vector) -> Vector:
    pointer = row.builder.inttoptr((row + 8 * at).value, row.value.type.as_pointer())
    return row.holding(row.builder.load(pointer))


@inline
def _pause_while(board: Array, at: int, is_positive: bool) -> None:
    for _ in range(_LOOKS):
        if (_peek(board, at) > 0) != is_positive:
            return
    _yield()


@inline
def _do_share(board: Array, row: int, share: int, shares: int) -> int:
    tasks = _word_at(row, TASKS)
    first, last = tasks * (share - 1) // shares, tasks * share // shares
    return calls.enter(board, _word_at(row, ENTRY), row + 8 * ARGUMENTS, first, last)


@inline
def _take_shares(board: Array) -> bool:
    took = False
    while _peek(board, _UNCLAIMED) > 0:
        share = _add(board, _UNCLAIMED, -1)
        if share <= 0:
            break
        row, took = board[_ROW], True
        _or(board, _FLAGS, _do_share(board, row, share, _word_at(row, SHARES)))
        _add(board, _UNFINISHED, -1)
    return took


@functools.cache
def leader() -> Kernel:
    """A kernel that makes calls in order, and says whether any had flags to report.

    It takes the board, their rows end to end, the result of `wake`, and a value for each slot.
    The last, if 0, is the address of `STACK_SCRATCH` bytes.
    """

    @kernel(writes(np.int64), reads(np.int64), int64, types.UniTuple(WORD, SLOTS - 1), WORD)
    def lead(board: Array, rows: Array, woken: int, given: tuple[int, ...], scratch: int) -> bool:
        row, slots, reports = _new_row(), _new_slots(), False
        for slot, word in enumerate(given):
            slots[slot] = number_in(word)
        slots[SLOTS - 1] = number_in(scratch) or int64(_new_scratch().ctypes.data)
        address = int64(row.ctypes.data)
        if woken:
            _add(board, _LINGERING, woken)
        for start in range(0, len(rows), WORDS):
            at = start + rows[start + END]
            for i in range(np.uint64(at - start)):
                row[i] = rows[np.uint64(start) + i]
            while rows[at]:
                row[rows[at] // SLOTS] += slots[rows[at] % SLOTS]
                at += 1
            shares = min(row[SHARES], board[_THREADS]) if row[SHARES] > 1 else 1
            if shares > 1 and _peek(board, _LINGERING) > 0 and not _exchange(board, _IN_USE, 1):
                row[SHARES] = board[_UNFINISHED] = shares
                board[_ROW], board[_FLAGS] = address, 0
                _exchange(board, _UNCLAIMED, shares)
                _take_shares(board)
                while _peek(board, _UNFINISHED):
                    _pause_while(board, _UNFINISHED, True)
                flags = board[_FLAGS]
                _exchange(board, _IN_USE, 0)
            else:
                flags = _do_share(board, address, 1, 1)
            reports |= bool(np.uint64(flags) > np.uint64(row[SAFE]))
        return reports

    return unchecked(lead)


@functools.cache
def _lingerer() -> Kernel:
    @kernel(writes(np.int64), writes(np.int64), int64)
    def linger(board: Array, pool_calls: Array, seen: int) -> None:
        yields = 0
        while yields < _LINGER and _peek(pool_calls, 0) == seen:
            yields = 0 if _take_shares(board) else yields + 1
            _pause_while(board, _UNCLAIMED, False)
        _add(board, _LINGERING, -1)

    return linger


def shares_of(tasks: int, nbytes: int) -> int:
    """The most threads that such a job is worth. Only the caller's own can raise an error."""
    return 1 if config.BOUNDSCHECK else min(tasks, nbytes // MIN_BYTES_PER_THREAD)


def wake(shares: int, nbytes: int) -> int:
    """Get threads to linger, if that pays for a job of this size. Return how many are new."""
    global _last_alone
    lingering = board.item(_LINGERING)
    if nbytes < LONG_JOB:
        if lingering > 0:
            return 0
        before, _last_alone = _last_alone, time.perf_counter()
        if _last_alone - before > _CLOSE:
            return 0
    board[_THREADS] = threads = pool.thread_count()
    woken = min(shares, threads, max(2 * nbytes // LONG_JOB, 2)) - 1 - lingering
    if woken <= 0 or board.item(_IN_USE):
        return 0
    pool.start(woken, _lingerer(), board, pool.calls, pool.calls.item())
    return woken


def run(work: Kernel, tasks: int, nbytes: int, *arguments: Any, safe: int = 0) -> bool:
    """As `pool.run`, for a kernel that returns flags or nothing: are any above `safe`?"""
    if (take := recorder.get()) and take(work, tasks, nbytes, safe, arguments):
        return False
    if nbytes < LONG_JOB or (shares := shares_of(tasks, nbytes)) < 2 or pool.thread_count() < 2:
        return (work(*arguments, 0, tasks) or 0) > safe
    lead, row = leader(), calls.written(work, tasks, shares, safe, arguments)
    return lead(board, row, wake(shares, nbytes), NO_SLOTS, 0)
