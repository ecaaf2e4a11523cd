"""From arrays to the addresses of their memory, and back."""

import functools
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

from thinwire._kernels.cpu.jit import Kernel, kernel, unchecked
from thinwire._kernels.dtypes import Array

_DATA = object.__basicsize__  # where NumPy's C interface finds an array's address


def bytes_between(low: int, high: int) -> Array:
    """Whatever holds that memory must outlive the view."""
    interface = {"data": (low, False), "shape": (high - low,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class _WordType(types.Type):
    pass


# A kernel's argument that is an int, or else an array that stands for its address. Nothing checks
# that, and the dispatcher knows no such type: call the kernel `unchecked`.
WORD = _WordType("word")
register_model(_WordType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, cgutils.intp_t)
)


@intrinsic  # type: ignore[untyped-decorator]
def number_in(typing_context: Any, word: Any) -> Any:
    return types.int64(WORD), lambda context, builder, signature, values: values[0]


@unbox(_WordType)  # type: ignore[untyped-decorator]
def _unbox(_: Any, given: Any, call: Any) -> Any:
    builder, python = call.builder, call.pyapi
    word = cgutils.alloca_once(builder, cgutils.intp_t)
    is_int = builder.icmp_unsigned("==", python.get_type(given), python.get_c_object("PyLong_Type"))
    with builder.if_else(is_int) as (number, array):
        with number:
            builder.store(python.long_as_ulonglong(given), word)
        with array:
            builder.store(builder.load(cgutils.pointer_add(builder, given, _DATA, word.type)), word)
    return NativeValue(builder.load(word))


@functools.cache
def _address_reader() -> Kernel:
    @kernel(WORD, is_instant=True)
    def read_address(array: Any) -> int:
        return number_in(array)

    return unchecked(read_address)


def address_of(array: Array) -> int:
    """`array.ctypes.data` takes five times as long."""
    return _address_reader()(array)
