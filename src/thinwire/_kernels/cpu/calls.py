"""A kernel call written down as a row of words, which compiled code can make on any thread."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, uint64
from numba.core import cgutils, types
from numba.extending import intrinsic

from thinwire._kernels.cpu.jit import Kernel, kernel, writes
from thinwire._kernels.cpu.simd import Vector
from thinwire._kernels.cpu.trace import Memory, traced
from thinwire._kernels.dtypes import Array

# A row begins with these. Flags above SAFE are reported. The kernel's address and arguments follow,
# up to END; and then, up to a zero, each word that takes a slot: its place * SLOTS + that slot.
TASKS, SHARES, SAFE, ENTRY, END, ARGUMENTS = range(6)
WORDS, SLOTS = 128, 9

# The one form in which all calls are made: (address of the arguments, first, last) -> flags.
_ENTRY_TYPES = int64, (int64,) * 3
_word = ir.IntType(64)


@traced
def enter(any_array: Memory, entry: Vector, *call: Vector) -> Vector:
    context, builder = any_array.context, entry.builder
    flags = _call_at(context, builder, entry.value, _ENTRY_TYPES, [each.value for each in call])
    return entry.holding(flags)


def _call_at(context: Any, builder: Any, address: Any, signature: Any, arguments: Any) -> Any:
    convention = context.call_conv
    callee = builder.inttoptr(address, ir.PointerType(convention.get_function_type(*signature)))
    status, result = convention.call_function(builder, callee, *signature, arguments)
    with cgutils.if_unlikely(builder, status.is_error):  # which takes checked bounds
        convention.return_status_propagate(builder, status)
    return result


def _entry_for(context: Any, module: Any, signature: Any, stored: Any) -> Any:
    """A function that finds a kernel and its arguments in a structure of the type `stored`."""
    convention = context.call_conv
    entry = ir.Function(module, convention.get_function_type(*_ENTRY_TYPES), "entry")
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    address, *span = convention.get_arguments(entry)
    call = builder.load(builder.inttoptr(address, stored.as_pointer()))
    code, held = cgutils.unpack_tuple(builder, call)
    arguments, result = [*cgutils.unpack_tuple(builder, held), *span], signature.return_type
    flags = _call_at(context, builder, code, (result, signature.args), arguments)
    convention.return_value(
        builder, _word(0) if result == types.none else builder.zext(flags, _word)
    )
    return entry


@functools.cache
def _writer(signature: Any) -> Kernel:
    def emit(context: Any, builder: Any, types_: Any, values: Any) -> Any:
        call = cgutils.make_anonymous_struct(builder, values[1:])
        end = ARGUMENTS + context.get_abi_sizeof(call.type) // 8
        assert end < WORDS * 7 // 8  # an array takes seven words or more, and one slot at most
        row = context.make_array(types_.args[0])(context, builder, values[0]).data
        entry = builder.ptrtoint(_entry_for(context, builder.module, signature, call.type), _word)
        for at, value in (ENTRY, entry), (END, _word(end)), (ARGUMENTS, call):
            builder.store(
                value, builder.bitcast(builder.gep(row, [_word(at)]), value.type.as_pointer())
            )
        return context.get_dummy_value()

    def type_call(typing_context: Any, row: Any, code: Any, arguments: Any) -> Any:
        return types.none(row, code, arguments), emit

    store = intrinsic(type_call)
    store.py_func = str(signature)

    operands = types.Tuple(signature.args[:-2])

    @kernel(writes(np.int64), int64, int64, uint64, int64, operands, is_instant=True)
    def write(row: Array, tasks: int, shares: int, safe: int, code: int, arguments: Any) -> None:
        row[TASKS], row[SHARES], row[SAFE] = tasks, shares, safe
        store(row, code, arguments)

    return write


@functools.cache
def _writer_and_code(work: Any) -> tuple[Kernel, int]:
    [compiled] = work.overloads.values()
    code = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return _writer(compiled.signature), code


def written(work: Kernel, tasks: int, shares: int, safe: int, arguments: tuple[Any, ...]) -> Array:
    """The row, which holds no reference to the arrays among the `arguments`."""
    write, code = _writer_and_code(work)
    write(row := np.zeros(WORDS, np.int64), tasks, shares, safe, code, arguments)
    return row


def places_of(arguments: tuple[Any, ...]) -> Iterator[int]:
    """Where a row has each number, or each array's address, in Numba's structure for arrays."""
    at = ARGUMENTS + 1
    for each in arguments:
        before, length = (4, 5 + 2 * each.ndim) if isinstance(each, np.ndarray) else (0, 1)
        yield at + before
        at += length
