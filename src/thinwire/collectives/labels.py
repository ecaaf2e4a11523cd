"""Running a function on the rank that holds the labels, and giving its result to all.

The result travels as the bytes of its arrays, followed by an outline in JSON. A short result rides
in the opening frame. Nothing is pickled, and nothing but the values leaves the holder.
"""

import functools
import json
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from thinwire._kernels.dtypes import Array, DType
from thinwire.arrays.interop import as_numpy, as_tensor, is_tensor
from thinwire.collectives.agreement import DIGEST_BYTES, FailTogether, Terms, frame_bytes
from thinwire.collectives.shares import broadcast
from thinwire.collectives.transport import Transport, as_bytes
from thinwire.errors import PeerError

_LENGTHS = struct.Struct("<QQ")  # of the arrays, and of the whole message
_ALIGNMENT = 16


@functools.cache
def _terms(holder: int) -> Terms:
    return Terms({"call": "apply_with_labels", "label_rank": holder})


def apply_on(transport: Transport, holder: int, fn: Callable[[], Any], reveal: bool) -> Any:
    """Call `fn` on `holder` alone, and return its result on every rank."""
    length = frame_bytes(transport)
    room = length - DIGEST_BYTES - _LENGTHS.size
    if transport.rank == holder:
        with FailTogether(transport, reveal=reveal):
            result = fn()
            message, arrays_end = _pack(result)
        short = message.size <= room
        lengths = _LENGTHS.pack(arrays_end, message.size)
        _terms(holder).agree(transport, lengths + message.tobytes() if short else lengths)
        if not short:
            broadcast(transport, message, holder)
        return result
    frames, start = _terms(holder).agree(transport), holder * length + DIGEST_BYTES
    arrays_end, size = _LENGTHS.unpack_from(frames, start)
    if size <= room:
        message = np.frombuffer(frames, np.uint8, size, start + _LENGTHS.size).copy()  # aligns it
    else:
        broadcast(transport, message := np.empty(size, np.uint8), holder)
    try:
        return _rebuild(json.loads(message[arrays_end:].tobytes()), message[:arrays_end])
    except (TypeError, ValueError, LookupError) as error:
        raise PeerError(f"rank {holder} sent a result that cannot be read: {error}") from None


def _pack(result: Any) -> tuple[Array, int]:
    pieces: list[Array] = []
    end = 0

    def outline(value: Any) -> Any:
        nonlocal end
        if isinstance(value, np.ndarray | np.generic | bytes) or is_tensor(value):
            kind, array = _as_array(value)
            described = {kind: [_describe(array.dtype), array.shape, end]}
            padding = np.zeros(-array.nbytes % _ALIGNMENT, np.uint8)
            pieces.extend((as_bytes(array), padding) if array.nbytes else ())
            end += array.nbytes + padding.size
            return described
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, dict):
            return {"dict": [outline(item) for item in value.items()]}
        if isinstance(value, tuple | list):
            return {"list" if isinstance(value, list) else "tuple": list(map(outline, value))}
        raise TypeError(
            f"cannot send a {type(value).__name__}: return arrays, tensors, numbers, text or "
            "bytes, alone or in tuples, lists and dicts"
        )

    text = json.dumps(outline(result)).encode()
    return np.concatenate([*pieces, np.frombuffer(text, np.uint8)]), end


def _as_array(value: Any) -> tuple[str, Array]:
    if isinstance(value, np.generic) or type(value) is np.ndarray:
        kind, array = "scalar" if isinstance(value, np.generic) else "array", np.asarray(value)
    elif isinstance(value, bytes):
        kind, array = "bytes", np.frombuffer(value, np.uint8)
    else:
        kind, array = "tensor" if is_tensor(value) else "array", as_numpy(value)
    _refuse_objects(array.dtype)
    if array.dtype.names is not None:
        # The gaps in a view such as `table[["score"]]` still hold the other fields: the labels.
        array, with_gaps = np.zeros(array.shape, array.dtype), array
        _copy_fields(array, with_gaps)
    return kind, array


def _copy_fields(destination: Array, source: Array) -> None:
    if source.dtype.names is None:
        destination[...] = source
    for name in source.dtype.names or ():
        _copy_fields(destination[name], source[name])


def _refuse_objects(dtype: DType) -> DType:
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds pointers; convert to numbers or fixed-width text")
    return dtype


def _describe(dtype: DType) -> Any:
    if dtype.fields is not None and dtype.names is not None:
        fields = [dtype.fields[name] for name in dtype.names]
        formats = [[_describe(field[0].base), field[0].shape] for field in fields]
        return [dtype.names, formats, [field[1] for field in fields], dtype.itemsize]
    return dtype.name if dtype.isbuiltin == 2 else dtype.str  # 2: bfloat16 and its kin


def _dtype(described: Any) -> DType:
    if isinstance(described, str):
        return _refuse_objects(np.dtype(described))
    names, formats, offsets, itemsize = described
    formats = [(_dtype(base), tuple(shape)) for base, shape in formats]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})


def _rebuild(outline: Any, data: Array) -> Any:
    if not isinstance(outline, dict):
        return outline
    [(kind, content)] = outline.items()
    if kind == "complex":
        return complex(*content)
    if container := {"dict": dict, "list": list, "tuple": tuple}.get(kind):
        return container(_rebuild(item, data) for item in content)
    described, shape, start = content
    array = np.ndarray(shape, _dtype(described), data[start:].data)
    if kind == "bytes":
        return array.tobytes()
    if kind == "scalar":
        return array[()]
    return as_tensor(array) if kind == "tensor" and "torch" in sys.modules else array
