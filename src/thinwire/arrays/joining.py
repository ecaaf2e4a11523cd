"""Joining buffers into `bytes`, which for a whole model is mostly a wait for fresh pages."""

import ctypes
import io
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from thinwire._kernels.cpu.addresses import address_of
from thinwire._kernels.dtypes import BYTE, Array
from thinwire.arrays.copying import copy_into

_FRESH_BYTES = 1 << 25  # below this, glibc hands out pages that it has used before


def joined(parts: Sequence[Any]) -> bytes:
    """`b"".join(parts)`, of flat buffers of bytes."""
    if (nbytes := sum(map(len, parts))) < _FRESH_BYTES:
        return b"".join(parts)
    # The stream takes the untouched zeros for its own, and hands them back without a copy.
    stream = io.BytesIO(bytes(nbytes))
    _fill(np.frombuffer(stream.getbuffer(), BYTE), parts)
    return stream.getvalue()


def _fill(out: Array, parts: Sequence[Any]) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):  # as NumPy asks for its own large arrays
        start = ctypes.c_void_p(address_of(out) & -mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(len(out)), mmap.MADV_HUGEPAGE)
    for part in parts:
        copy_into(out[: len(part)], np.frombuffer(part, BYTE))
        out = out[len(part) :]
