"""Sharing a kernel call that takes only microseconds among the pool's threads.

Waking a thread and passing it the GIL takes longer than such a call. So threads that have helped
linger a moment outside Python, watching a board on which the next call is posted. The caller takes
whatever shares are left, and so never waits for a thread that has not started one.
"""

import functools
import os
import threading
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import int64
from numba.core import cgutils, types
from numba.extending import intrinsic

from thinwire._kernels.cpu import pool
from thinwire._kernels.cpu.jit import Kernel, inline, kernel, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import Array

# Posting a call costs about as much as streaming this many bytes.
MIN_BYTES_PER_THREAD = 1 << 19
_LINGER = 500  # looks at the board: one or two tenths of a millisecond

# The board. A thread reads the call only after claiming a share, while its caller must wait.
_UNCLAIMED, _UNFINISHED, _LINGERING, _BITS, _CODE, _ARGUMENTS, _TASKS, _SHARES = range(8)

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


def _type_address_of(typing_context: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, values[0]), ir.IntType(64))

    return int64(value), emit


_address_of = intrinsic(_type_address_of)


def _caller(signature: Any) -> Kernel:
    """Calls the kernel at an address, with the arguments at another."""
    result, operands = signature.return_type, signature.args

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        code, address, first, last = values
        held = context.get_value_type(types.Tuple(operands[:-2])).as_pointer()
        arguments = cgutils.unpack_tuple(builder, builder.load(builder.inttoptr(address, held)))
        kind = context.call_conv.get_function_type(result, operands)
        callee = builder.inttoptr(code, ir.PointerType(kind))
        call = (builder, callee, result, operands, [*arguments, first, last])
        return context.call_conv.call_function(*call)[1]

    def type_call(typing_context: Any, code: Any, address: Any, first: Any, last: Any) -> Any:
        return int64(int64, int64, int64, int64), emit

    compiled = intrinsic(type_call)
    compiled.py_func = str(signature)
    return compiled


class _Crew(NamedTuple):
    lead: Kernel
    linger: Kernel
    board: Array
    in_use: threading.Lock


@functools.cache
def _crew(signature: Any) -> _Crew:
    call = _caller(signature)

    @inline
    def take_shares(board: Array) -> bool:
        took = False
        while _peek(board, _UNCLAIMED) > 0:
            share = _add(board, _UNCLAIMED, -1)
            if share <= 0:
                break
            tasks, shares, took = board[_TASKS], board[_SHARES], True
            first, last = tasks * (share - 1) // shares, tasks * share // shares
            _or(board, _BITS, call(board[_CODE], board[_ARGUMENTS], first, last))
            _add(board, _UNFINISHED, -1)
        return took

    @kernel(writes(np.int64), int64, types.Tuple(signature.args[:-2]), int64, int64, int64)
    def lead(board: Array, code: int, arguments: Any, tasks: int, shares: int, woken: int) -> Any:
        _add(board, _LINGERING, woken)
        board[_CODE], board[_ARGUMENTS], board[_BITS] = code, _address_of(arguments), 0
        board[_TASKS], board[_SHARES], board[_UNFINISHED] = tasks, shares, shares
        _exchange(board, _UNCLAIMED, shares)
        take_shares(board)
        while _peek(board, _UNFINISHED):
            _yield()
        return np.uint64(board[_BITS])

    @kernel(writes(np.int64))
    def linger(board: Array) -> None:
        looks = 0
        while looks < _LINGER:
            looks = 0 if take_shares(board) else looks + 1
            _yield()
        _add(board, _LINGERING, -1)

    return _Crew(lead, linger, np.zeros(8, np.int64), threading.Lock())


@functools.cache
def _crew_and_code(work: Any) -> tuple[_Crew, int]:
    [compiled] = work.overloads.values()
    code = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return _crew(compiled.signature), code


for _cached in (_crew, _crew_and_code):
    os.register_at_fork(after_in_child=_cached.cache_clear)


def run(work: Kernel, tasks: int, nbytes: int, *arguments: Any) -> int:
    """As `pool.run`, for a kernel that returns uint64 flags. Returns their union."""
    threads = min(tasks, nbytes // MIN_BYTES_PER_THREAD, pool.thread_count())
    if threads > 1 and not numba.config.BOUNDSCHECK:  # only a direct call can raise
        crew, code = _crew_and_code(work)
        if not crew.in_use.locked():
            with crew.in_use:
                woken = max(threads - 1 - crew.board.item(_LINGERING), 0)
                if woken:
                    pool.start(woken, crew.linger, crew.board)
                return crew.lead(crew.board, code, arguments, tasks, threads, woken)
    return work(*arguments, 0, tasks)
