"""Recording the kernel calls that a function makes, to repeat them on other memory without Python.

Python takes microseconds to reach each kernel, and several times as long once the kernel before has
pushed it out of the cache. A program enters compiled code once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from thinwire._kernels.cpu import calls, crew
from thinwire._kernels.cpu.addresses import address_of, bytes_between
from thinwire._kernels.cpu.calls import ARGUMENTS, END, SLOTS, WORDS
from thinwire._kernels.cpu.trace import CACHE_LINE
from thinwire._kernels.dtypes import BYTE, Array, DType

# What a slot holds while it is recorded lies far above all addresses and counts.
_REACH = 1 << 55
_SCRATCH = SLOTS - 1


class Slot:
    """Stands for what each run gives: a `number`, such as a seed, or an array."""

    def __init__(self, index: int) -> None:
        self.number = (2 * index + 2) * _REACH
        self._memory = bytes_between(self.number - _REACH, self.number + _REACH)

    def array(self, shape: Any, dtype: DType, strides: Any = None) -> Array:
        """It has no memory, so only kernels may be given it."""
        return np.ndarray(shape, dtype, self._memory, _REACH, strides)


_SLOTS = [*map(Slot, range(_SCRATCH))]


class _Recording:
    def __init__(self) -> None:
        self.rows: list[Array] = []
        self.kept: list[object] = []
        self.shares = self.nbytes = self.scratch_bytes = 0
        self._scratch: list[tuple[range, int, Array]] = []  # addresses, and where a run has them

    def take(self, work: Any, tasks: int, nbytes: int, safe: int, arguments: Any) -> bool:
        """Unless the call needs nothing of a run's, as that of a signal's handler does not."""
        arrays = [
            (each if each.base is None else each.base, address_of(each), kind.mutable)
            for each, kind in zip(arguments, calls.signature_of(work).args, strict=False)
            if isinstance(each, np.ndarray) and each.size
        ]
        others = [each for each in arrays if not self._slot_of(each[1])]
        if len(others) == len(arrays):
            return False
        for whole, address, is_written in others:
            if not is_written:
                self.kept.append(whole)
            elif not self._slot_of(address):
                self._add_scratch(whole)
        if (shares := crew.shares_of(tasks, nbytes)) > 1:
            self.shares, self.nbytes = max(self.shares, shares), max(self.nbytes, nbytes)
        self.rows.append(self._marked(calls.written(work, tasks, shares, safe, arguments)))
        return True

    def _add_scratch(self, array: Array) -> None:
        start = address_of(array)
        self._scratch.append((range(start, start + array.nbytes), self.scratch_bytes, array))
        self.scratch_bytes += array.nbytes + -array.nbytes % CACHE_LINE

    def _marked(self, row: Array) -> Array:
        marks = row.item(END)
        for at, word in enumerate(row[ARGUMENTS:marks].tolist(), ARGUMENTS):
            if word and (found := self._slot_of(word)):
                row[at], row[marks] = found[1], at * SLOTS + found[0]
                marks += 1
        assert marks < WORDS
        return row

    def _slot_of(self, word: int) -> tuple[int, int] | None:
        """Its slot, and what to add to that."""
        if _REACH <= word < _SLOTS[-1].number + _REACH:
            index = (word - _REACH) // (2 * _REACH)
            return index, word - _SLOTS[index].number
        for addresses, start, _ in self._scratch:
            if word in addresses:
                return _SCRATCH, start + word - addresses.start
        return None


class Program:
    """The calls of `crew.run` that `function` makes when it is given three slots.

    It must do nothing else to any values. An array that a kernel writes, and that is no slot's, is
    scratch: each run has its own, uninitialised. Other arrays, and numbers below 2**55, are kept.
    """

    def __init__(self, function: Callable[[Slot, Slot, Slot], object]) -> None:
        recording = _Recording()
        token = crew.recorder.set(recording.take)
        try:
            function(*_SLOTS)
        finally:
            crew.recorder.reset(token)
        self._rows, self._kept = np.concatenate(recording.rows), recording.kept
        self._shares, self._nbytes = recording.shares, recording.nbytes
        self._scratch_bytes, self._lead = recording.scratch_bytes, crew.leader()

    def run(self, first: Array | int, second: Array | int, third: Array | int = 0) -> bool:
        """With these in the slots. Says whether any call had flags to report."""
        nbytes = self._scratch_bytes
        scratch = np.empty(nbytes, BYTE) if nbytes > crew.STACK_SCRATCH else 0
        woken = self._shares and crew.wake(self._shares, self._nbytes)
        return self._lead(crew.board, self._rows, woken, first, second, third, scratch)
