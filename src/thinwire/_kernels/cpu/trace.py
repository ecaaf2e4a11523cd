"""Straight-line SIMD code for Numba kernels.

A `@traced` function runs at compile time, on `Vector` and `Memory` stand-ins, so its Python loops
unroll and its `if`s on captured settings vanish. A kernel calls it like any function, and keeps
the loops and branches that depend on data. Numbers, vectors and tuples of them pass both ways.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model
from numba.np.arrayobj import populate_array
from numba.np.numpy_support import as_dtype
from numpy.typing import DTypeLike

from thinwire._kernels.cpu.jit import Kernel, has_avx512
from thinwire._kernels.cpu.shortcuts import replaced_if
from thinwire._kernels.cpu.simd import Vector, call_llvm, first_lanes, llvm_type
from thinwire._kernels.dtypes import DType, stored_as

CACHE_LINE = 64

_int32, _int64 = ir.IntType(32), ir.IntType(64)


def has_masked_loads(dtype: DType) -> bool:
    return dtype.itemsize >= 4 or has_avx512()


@dataclass(frozen=True)
class Memory:
    """A contiguous array. Positions count its own elements, whatever type is read or written."""

    context: Any
    builder: Any
    array: Any
    dtype: DType

    def load(
        self,
        at: Vector | int,
        lanes: int = 1,
        dtype: DTypeLike | None = None,
        count: Vector | None = None,
    ) -> Vector:
        """Read `lanes` values; with `count`, at most that many, and zeros after them."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        zeros = Vector(self.builder, llvm_type(dtype, lanes)(None), dtype)
        pointer = self._pointer(at, zeros, count)
        if count is None:
            return zeros.holding(self.builder.load(pointer, align=1))
        if not has_masked_loads(dtype):
            return self._load_padded(pointer, zeros, count)
        arguments = (pointer, _int32(1), first_lanes(count, lanes).value, zeros.value)
        name = f"llvm.masked.load.{zeros.llvm_name}.p0"
        return zeros.holding(call_llvm(self.builder, name, zeros.value.type, *arguments))

    def _load_padded(self, pointer: Any, zeros: Vector, count: Vector) -> Vector:
        """With no instruction for it, LLVM would branch for each lane, whatever the mask."""
        builder = self.builder

        def by_way_of_the_stack() -> list[Vector]:
            buffer = cgutils.alloca_once(builder, zeros.value.type)
            builder.store(zeros.value, buffer)
            length = self._index(0).maximum(count).value
            cgutils.raw_memcpy(builder, buffer, pointer, length, zeros.dtype.itemsize)
            return [count.holding(buffer)]

        [source] = replaced_if(count < zeros.lanes, [count.holding(pointer)], by_way_of_the_stack)
        return zeros.holding(builder.load(source.value, align=1))

    def store(self, at: Vector | int, vector: Vector, count: Vector | None = None) -> None:
        """Write `vector`; with `count`, at most that many of its lanes."""
        pointer = self._pointer(at, vector, count)
        if count is None:
            self.builder.store(vector.value, pointer, align=1)
        elif has_avx512():
            self._store_masked(pointer, vector, count)
        else:  # AMD's masked stores take a dozen cycles, whatever the mask
            with self.builder.if_else((count >= vector.lanes).value) as (whole, partial):
                with whole:
                    self.builder.store(vector.value, pointer, align=1)
                with partial, self.builder.if_then((count > 0).value):
                    self._store_masked(pointer, vector, count)

    def _store_masked(self, pointer: Any, vector: Vector, count: Vector) -> None:
        arguments = (vector.value, pointer, _int32(1), first_lanes(count, vector.lanes).value)
        call_llvm(
            self.builder, f"llvm.masked.store.{vector.llvm_name}.p0", ir.VoidType(), *arguments
        )

    def atomic(self, operation: str, at: Vector | int, value: Vector) -> Vector:
        """Apply "add", "or" or "xchg" to an element that threads share; return its old value."""
        pointer = self._pointer(at, value, None)
        return value.holding(self.builder.atomic_rmw(operation, pointer, value.value, "acq_rel"))

    def prefetch(self, at: Vector | int) -> None:
        """Ask for a cache line. It may lie outside the array."""
        address = self.builder.gep(self.array.data, [self._index(at).value])
        pointer = self.builder.bitcast(address, cgutils.voidptr_t)
        read, keep_in_all_caches, data = _int32(0), _int32(3), _int32(1)
        arguments = (pointer, read, keep_in_all_caches, data)
        call_llvm(self.builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)

    def before_a_line(self) -> Vector:
        """How many elements lie before the first cache line that begins in the array."""
        address = self._index(0).holding(self.builder.ptrtoint(self.array.data, _int64))
        return (-address & CACHE_LINE - 1) >> self.dtype.itemsize.bit_length() - 1

    def _index(self, at: Vector | int) -> Vector:
        return Vector(self.builder, _int64(0), np.dtype(np.int64)).full(at)

    def _pointer(self, at: Vector | int, vector: Vector, count: Vector | None) -> Any:
        index = self._index(at)
        if self.context.enable_boundscheck:
            lanes = self._index(vector.lanes)
            nbytes = (lanes if count is None else lanes.minimum(count)) * vector.dtype.itemsize
            size = index.holding(self.array.nitems)
            outside = (nbytes > 0) & ((index < 0) | (nbytes > (size - index) * self.dtype.itemsize))
            with cgutils.if_unlikely(self.builder, outside.value):
                message = ("vector access is out of bounds",)
                self.context.call_conv.return_user_exc(self.builder, IndexError, message)
        address = self.builder.gep(self.array.data, [index.value])
        return self.builder.bitcast(address, vector.value.type.as_pointer())


class _VectorType(types.Type):
    def __init__(self, element: DType, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"{element}x{lanes}")


def _vector_model(manager: Any, vector: _VectorType) -> Any:
    return models.PrimitiveModel(manager, vector, llvm_type(vector.element, vector.lanes))


register_model(_VectorType)(_vector_model)


def _stand_in(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        items = zip(numba_type, cgutils.unpack_tuple(builder, value), strict=True)
        return tuple(_stand_in(context, builder, *item) for item in items)
    if isinstance(numba_type, types.Array):
        array = context.make_array(numba_type)(context, builder, value)
        return Memory(context, builder, array, as_dtype(numba_type.dtype))
    if isinstance(numba_type, _VectorType):
        return Vector(builder, value, numba_type.element)
    return Vector(builder, value, as_dtype(numba_type))


def _numba_type(result: Any) -> Any:
    if result is None:
        return types.none
    if not isinstance(result, Vector):
        return types.BaseTuple.from_types([_numba_type(item) for item in result])
    if result.lanes > 1:
        return _VectorType(result.dtype, result.lanes)
    return numba.from_dtype(stored_as(result.dtype))


def _llvm_value(context: Any, builder: Any, result: Any) -> Any:
    if result is None:
        return context.get_dummy_value()
    if isinstance(result, Vector):
        return result.value
    items = [_llvm_value(context, builder, item) for item in result]
    return context.make_tuple(builder, _numba_type(result), items)


def traced(function: Callable[..., Any]) -> Kernel:
    """Make `function` callable from kernels. Other traced code calls its `py_func`."""

    @functools.cache
    def result_type(arguments: Any) -> Any:
        # Numba wants the type before it wants code, so trace once into a module that is dropped.
        context = cpu_target.target_context
        signature = context.call_conv.get_function_type(types.none, ())
        builder = ir.IRBuilder(ir.Function(ir.Module(), signature, "dry").append_basic_block())
        blank = context.get_constant_undef(arguments)
        return _numba_type(function(*_stand_in(context, builder, arguments, blank)))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = function(*_stand_in(context, builder, signature.args[0], values[0]))
        return _llvm_value(context, builder, result)

    def type_call(typing_context: Any, *argument_types: Any) -> Any:
        arguments = types.StarArgTuple.from_types([types.unliteral(t) for t in argument_types])
        return result_type(arguments)(arguments), emit

    compiled = intrinsic(type_call)
    compiled.py_func = function
    return compiled


@functools.cache
def stack_array(dtype: DTypeLike, length: int) -> Kernel:
    """A function that gives a kernel uninitialised scratch space on its own stack."""
    element = stored_as(np.dtype(dtype))
    array_type = types.Array(numba.from_dtype(element), 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = cgutils.alloca_once(builder, context.get_data_type(array_type.dtype), size=length)
        data.align = 64
        array = context.make_array(array_type)(context, builder)
        itemsize = _int64(element.itemsize)
        populate_array(array, data, [_int64(length)], [itemsize], itemsize, meminfo=None)
        return array._getvalue()

    def type_call(typing_context: Any) -> Any:
        return array_type(), emit

    compiled = intrinsic(type_call)
    compiled.py_func = (element, length)
    return compiled


@intrinsic  # type: ignore[untyped-decorator]
def bytes_at(typing_context: Any, address: Any, length: Any) -> Any:
    """The memory of an array that the kernel's caller holds on to."""
    array_type = types.Array(types.uint8, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        data = builder.inttoptr(values[0], cgutils.voidptr_t)
        populate_array(array, data, [values[1]], [_int64(1)], _int64(1), meminfo=None)
        return array._getvalue()

    return array_type(types.int64, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def tail(typing_context: Any, array: Any, start: Any) -> Any:
    """`array[start:]`, without the dozen instructions that wrap `start` and hold it in range."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        offset = context.cast(builder, values[1], start, types.int64)
        view.data, view.nitems = builder.gep(view.data, [offset]), builder.sub(view.nitems, offset)
        view.shape = cgutils.pack_array(builder, [view.nitems])
        return view._getvalue()

    return (array(array, start), emit) if (array.ndim, array.layout) == (1, "C") else None
