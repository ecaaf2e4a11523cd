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


class Slot(int):
    """Stands for a number that each run gives: a seed, or the address of an array."""

    def array(self, shape: Any, dtype: DType, strides: Any = None) -> Array:
        """It has no memory, so only kernels may be given it."""
        return np.ndarray(
            shape, dtype, bytes_between(self - _REACH, self + _REACH), _REACH, strides
        )


_SLOTS = [Slot((2 * number + 2) * _REACH) for number in range(_SCRATCH)]


class Program:
    """The calls of `crew.run` that `function` makes when it is given three slots.

    It must do nothing else to any values. An array that a kernel writes, and that is no slot's, is
    scratch: each run has its own, uninitialised. All other arguments are kept as they are.
    """

    def __init__(self, function: Callable[[Slot, Slot, Slot], object]) -> None:
        self._rows, self._kept = np.empty(0, np.int64), list[object]()
        self._shares = self._nbytes = self._scratch_bytes = 0
        self._scratch: dict[int, tuple[Array, int]] = {}
        token = crew.recorder.set(self._record)
        try:
            function(*_SLOTS)
        finally:
            crew.recorder.reset(token)
        self._scratch.clear()
        self._lead = crew.leader()

    def _record(self, work: Any, tasks: int, nbytes: int, safe: int, arguments: Any) -> None:
        shares = crew.shares_of(tasks, nbytes)
        if shares > 1:
            self._shares, self._nbytes = max(self._shares, shares), max(self._nbytes, nbytes)
        for each, kind in zip(arguments, work.signatures[0], strict=False):
            if isinstance(each, np.ndarray) and each.size and address_of(each) < _REACH:
                self._note(each, kind.mutable)
        row = calls.written(work, tasks, shares, safe, arguments)
        words, marks = row[: row[END]].tolist(), row[END]
        for at, word in enumerate(words[ARGUMENTS:], ARGUMENTS):
            if found := self._slot_of(word):
                row[at], row[marks] = found[1], at * SLOTS + found[0]
                marks += 1
        assert marks < WORDS
        self._rows = np.concatenate([self._rows, row])

    def _note(self, array: Array, is_written: bool) -> None:
        whole = array if array.base is None else array.base
        if is_written and id(whole) not in self._scratch:
            self._scratch[id(whole)] = whole, self._scratch_bytes
            self._scratch_bytes += whole.nbytes + -whole.nbytes % CACHE_LINE
        elif id(whole) not in self._scratch:
            self._kept.append(whole)

    def _slot_of(self, word: int) -> tuple[int, int] | None:
        """Its slot, and what to add to that."""
        if _REACH <= word < _SLOTS[-1] + _REACH:
            number = (word - _REACH) // (2 * _REACH)
            return number, word - _SLOTS[number]
        for whole, start in self._scratch.values():
            if 0 <= (offset := word - address_of(whole)) < whole.nbytes:
                return _SCRATCH, start + offset
        return None

    def run(self, first: Array | int, second: Array | int, third: Array | int = 0) -> bool:
        """With these in the slots. Says whether any call had flags to report."""
        nbytes = self._scratch_bytes
        scratch = np.empty(nbytes, BYTE) if nbytes > crew.STACK_SCRATCH else 0
        woken = self._shares and crew.wake(self._shares, self._nbytes)
        return self._lead(crew.board, self._rows, woken, first, second, third, scratch)
