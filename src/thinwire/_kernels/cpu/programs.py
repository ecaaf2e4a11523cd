"""Recording the kernel calls that a function makes, to repeat them on other memory without Python.

Python takes microseconds to reach each kernel, and several times as long once the kernel before has
pushed it out of the cache. A program enters compiled code once.
"""

import math
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.cpu import calls, crew
from thinwire._kernels.cpu.addresses import address_of, bytes_between
from thinwire._kernels.cpu.arrays.strided import extent_of
from thinwire._kernels.cpu.calls import END, SLOTS
from thinwire._kernels.cpu.trace import CACHE_LINE
from thinwire._kernels.dtypes import BYTE, Array, DType

_SCRATCH = SLOTS - 1
_NUMBERS = range(2**62, 2**62 + _SCRATCH)  # far above all counts


class _Span(NamedTuple):
    """These addresses stand for what a run has in a `slot`, plus their distance from `origin`."""

    addresses: range
    slot: int
    origin: int
    memory: Array


class Slot:
    """Stands for what each run gives: a `number`, such as a seed, or an array."""

    def __init__(self, index: int, spans: list[_Span]) -> None:
        self.number, self._index, self._spans = _NUMBERS[index], index, spans

    def array(self, shape: tuple[int, ...], dtype: DType, strides: Any = None) -> Array:
        """Zeros that take no memory, and that nothing but a kernel may be asked to write."""
        start, nbytes = 0, math.prod(shape) * dtype.itemsize
        if strides is not None:
            start, nbytes = extent_of(shape, strides, dtype.itemsize)
        zeros = np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ), BYTE)
        low = address_of(zeros)
        self._spans.append(_Span(range(low, low + nbytes), self._index, low + start, zeros))
        return np.ndarray(shape, dtype, bytes_between(low, low + nbytes), start, strides)


class _Recording:
    def __init__(self) -> None:
        self.rows: list[Array] = []
        self.kept: list[object] = []
        self.spans: list[_Span] = []
        self.shares = self.nbytes = self.scratch_bytes = 0

    def take(self, work: Any, tasks: int, nbytes: int, safe: int, arguments: Any) -> bool:
        """Unless the call needs nothing of a run's, as that of a signal's handler does not."""
        [kinds] = work.signatures
        unknown = [
            (each, kind.mutable)
            for each, kind in zip(arguments, kinds, strict=False)
            if isinstance(each, np.ndarray) and not self._slot_of(each)
        ]
        if len(unknown) == sum(isinstance(each, np.ndarray) for each in arguments):
            return False
        for array, is_written in unknown:
            if not (is_written and array.size):
                self.kept.append(array)
            elif not self._slot_of(array):  # another argument may be a view of the same
                self._add_scratch(array if array.base is None else array.base)
        if (shares := crew.shares_of(tasks, nbytes)) > 1:
            self.shares, self.nbytes = max(self.shares, shares), max(self.nbytes, nbytes)
        self.rows.append(
            self._marked(calls.written(work, tasks, shares, safe, arguments), arguments)
        )
        return True

    def _add_scratch(self, array: Array) -> None:
        start = address_of(array)
        addresses = range(start, start + array.nbytes)
        self.spans.append(_Span(addresses, _SCRATCH, start - self.scratch_bytes, array))
        self.scratch_bytes += array.nbytes + -array.nbytes % CACHE_LINE

    def _marked(self, row: Array, arguments: tuple[Any, ...]) -> Array:
        marks = row.item(END)
        for at, each in zip(calls.places_of(arguments), arguments, strict=True):
            if found := self._slot_of(each):
                assert row[at] == (address_of(each) if isinstance(each, np.ndarray) else each)
                row[at], row[marks] = found[1], at * SLOTS + found[0]
                marks += 1
        return row

    def _slot_of(self, argument: Any) -> tuple[int, int] | None:
        """Its slot, and what to add to that."""
        if not isinstance(argument, np.ndarray):
            is_number = type(argument) is int and argument in _NUMBERS
            return (_NUMBERS.index(argument), 0) if is_number else None
        address = address_of(argument)
        for addresses, slot, origin, _ in self.spans:
            if address in addresses:
                return slot, address - origin
        return None


class Program:
    """The calls of `crew.run` that `function` makes when it is given this many `slots`.

    It must do nothing else to any values, and goes the way that it would if no call had flags.
    An array that a kernel writes, and that is no slot's, is scratch: each run has its own,
    uninitialised. All other arguments are kept as they are.
    """

    def __init__(self, function: Callable[..., object], slots: int) -> None:
        recording = _Recording()
        token = crew.recorder.set(recording.take)
        try:
            function(*(Slot(index, recording.spans) for index in range(slots)))
        finally:
            crew.recorder.reset(token)
        self._rows, self._kept = np.concatenate(recording.rows), recording.kept
        self._shares, self._nbytes = recording.shares, recording.nbytes
        self._scratch_bytes, self._lead = recording.scratch_bytes, crew.leader()
        self._unused = crew.NO_SLOTS[slots:]

    def run(self, *slots: Array | int) -> bool:
        """Says whether any call had flags to report."""
        nbytes = self._scratch_bytes
        scratch = np.empty(nbytes, BYTE) if nbytes > crew.STACK_SCRATCH else 0
        woken = self._shares and crew.wake(self._shares, self._nbytes)
        return self._lead(crew.board, self._rows, woken, slots + self._unused, scratch)
