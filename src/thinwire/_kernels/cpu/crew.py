"""Sharing a kernel call that takes only microseconds among the pool's threads.

Waking a thread and passing it the GIL takes longer than such a call. So threads that have helped
linger a moment outside Python, watching a board on which the next call is posted. The caller takes
whatever shares are left, and so never waits for a thread that has not started one.

Neither this nor `pool.run` can replace the other. On two cores, the row maxima of 1 MiB take 22 us
here, 42 through `pool.run` and 30 on one thread; of 4 MiB, 64, 85 and 102. But only `pool.run` can
share a Python function, such as a sort's steps or NumPy's copies.
"""

import functools
import os
import threading
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64
from numba.core import cgutils, config, types
from numba.extending import intrinsic

from thinwire._kernels.cpu import pool
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import Array

# Posting a call costs about as much as streaming this many bytes.
MIN_BYTES_PER_THREAD = 1 << 19
_LINGER = 150  # yields: a few tenths of a millisecond
_LOOKS = 4096  # at the board between two yields, each of which is deaf for up to a microsecond

# The board. A thread reads the call only after claiming a share, while its caller must wait.
_UNCLAIMED, _UNFINISHED, _LINGERING, _BITS, _ENTRY, _CALL, _TASKS, _SHARES = range(8)

_yield = types.ExternalFunction("sched_yield", types.int32())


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


_word = ir.IntType(64)
# The one form in which helpers see every call: (address of the call, first, last) -> flags.
_ENTRY_TYPE = ir.FunctionType(_word, [_word] * 3)


@traced
def _enter(entry: Vector, call: Vector, first: Vector, last: Vector) -> Vector:
    callee = entry.builder.inttoptr(entry.value, _ENTRY_TYPE.as_pointer())
    return entry.holding(entry.builder.call(callee, [call.value, first.value, last.value]))


def _packer(signature: Any) -> Kernel:
    """Puts a kernel's address and arguments on the stack. Gives an entry, and the call for it."""
    result, operands = signature.return_type, signature.args

    def emit(context: Any, outer: Any, types_: Any, values: Any) -> Any:
        call = cgutils.alloca_once_value(outer, cgutils.make_anonymous_struct(outer, values))
        entry = ir.Function(outer.module, _ENTRY_TYPE, "entry")
        entry.linkage = "internal"
        builder, (address, first, last) = ir.IRBuilder(entry.append_basic_block()), entry.args
        code, held = cgutils.unpack_tuple(
            builder, builder.load(builder.inttoptr(address, call.type))
        )
        kind = context.call_conv.get_function_type(result, operands)
        callee = builder.inttoptr(code, ir.PointerType(kind))
        arguments = [*cgutils.unpack_tuple(builder, held), first, last]
        _, flags = context.call_conv.call_function(builder, callee, result, operands, arguments)
        builder.ret(_word(0) if result == types.none else builder.zext(flags, _word))
        addresses = [outer.ptrtoint(each, _word) for each in (entry, call)]
        return context.make_tuple(outer, types_.return_type, addresses)

    def type_call(typing_context: Any, code: Any, arguments: Any) -> Any:
        return types.UniTuple(int64, 2)(code, arguments), emit

    compiled = intrinsic(type_call)
    compiled.py_func = str(signature)
    return compiled


@inline
def _pause_while(board: Array, at: int, is_positive: bool) -> None:
    for _ in range(_LOOKS):
        if (_peek(board, at) > 0) != is_positive:
            return
    _yield()


@inline
def _take_shares(board: Array) -> bool:
    took = False
    while _peek(board, _UNCLAIMED) > 0:
        share = _add(board, _UNCLAIMED, -1)
        if share <= 0:
            break
        tasks, shares, took = board[_TASKS], board[_SHARES], True
        first, last = tasks * (share - 1) // shares, tasks * share // shares
        _or(board, _BITS, _enter(board[_ENTRY], board[_CALL], first, last))
        _add(board, _UNFINISHED, -1)
    return took


@functools.cache
def _leader(signature: Any) -> Kernel:
    pack = _packer(signature)

    @kernel(writes(np.int64), int64, types.Tuple(signature.args[:-2]), int64, int64, int64)
    def lead(board: Array, code: int, arguments: Any, tasks: int, shares: int, woken: int) -> Any:
        _add(board, _LINGERING, woken)
        board[_ENTRY], board[_CALL] = pack(code, arguments)
        board[_TASKS], board[_SHARES], board[_UNFINISHED], board[_BITS] = tasks, shares, shares, 0
        _exchange(board, _UNCLAIMED, shares)
        _take_shares(board)
        while _peek(board, _UNFINISHED):
            _pause_while(board, _UNFINISHED, True)
        return np.uint64(board[_BITS])

    return lead


@functools.cache
def _crew() -> tuple[Kernel, Array, threading.Lock]:
    @kernel(writes(np.int64), writes(np.int64), int64)
    def linger(board: Array, pool_calls: Array, seen: int) -> None:
        yields = 0
        while yields < _LINGER and _peek(pool_calls, 0) == seen:
            yields = 0 if _take_shares(board) else yields + 1
            _pause_while(board, _UNCLAIMED, False)
        _add(board, _LINGERING, -1)

    return linger, np.zeros(8, np.int64), threading.Lock()


os.register_at_fork(after_in_child=_crew.cache_clear)


@functools.cache
def _leader_and_code(work: Any) -> tuple[Kernel, int]:
    [compiled] = work.overloads.values()
    code = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return _leader(compiled.signature), code


def run(work: Kernel, tasks: int, nbytes: int, *arguments: Any) -> int:
    """As `pool.run`, for a kernel that returns flags or nothing. Returns their union."""
    # Only a direct call can raise.
    if (
        nbytes >= 2 * MIN_BYTES_PER_THREAD
        and (threads := min(tasks, nbytes // MIN_BYTES_PER_THREAD, pool.thread_count())) > 1
        and not config.BOUNDSCHECK
    ):
        (lead, code), (linger, board, in_use) = _leader_and_code(work), _crew()
        if not in_use.locked():
            with in_use:
                woken = max(threads - 1 - board.item(_LINGERING), 0)
                if woken:
                    pool.start(woken, linger, board, pool.calls, pool.calls.item())
                return lead(board, code, arguments, tasks, threads, woken)
    return work(*arguments, 0, tasks)
