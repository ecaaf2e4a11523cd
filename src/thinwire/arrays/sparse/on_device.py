"""The loops over coordinates for tensors that stay on a GPU, in PyTorch's own operations.

Arguments have been checked. As on the host, a conversion also lists the first row that is at fault.
"""

import sys
from typing import Any

import numpy as np

from thinwire._kernels.devices import device_of
from thinwire.arrays.integers import INT64, INT64_MAX

Sizes = tuple[int, ...]


class DeviceOrder:
    """As `Order`, without the values."""

    def __init__(self, coords: Any, merged: bool) -> None:
        torch = sys.modules["torch"]
        rows, positions = coords.long(), torch.arange(len(coords), device=coords.device)
        for column in reversed(rows.unbind(1)):
            positions = positions[column[positions].argsort(stable=True)]
        rows, self._positions = rows[positions], positions
        if merged:
            self._begins_run = torch.ones_like(positions, dtype=torch.bool)
            self._begins_run[1:] = (rows[1:] != rows[:-1]).any(1)
            rows = rows[self._begins_run]
        self._coords = rows.to(coords.dtype)

    def coords(self) -> Any:
        return self._coords

    def positions(self) -> Any:
        return self._positions

    def run_numbers(self) -> Any:
        return self._begins_run.cumsum(0) - 1


def ravel(coords: Any, shape: Sizes, strides: Sizes, mode: str) -> tuple[Any, list[int]]:
    # An axis of one element has a stride beyond int64, and needs none.
    table = np.array([shape, [step & INT64_MAX for step in strides]], INT64)
    rows, (lengths, steps), faults = coords.long(), device_of(coords).table(table), []
    if mode == "clip":
        rows = rows.clamp(min=0).minimum(lengths - 1)
    elif mode == "wrap":
        rows = rows % lengths
    else:
        faults = _first(((rows < 0) | (rows >= lengths)).any(1))
    return (rows * steps).sum(1), faults


def unravel(flat: Any, shape: Sizes, strides: Sizes, order: Sizes) -> tuple[Any, list[int]]:
    rest = flat.long()
    out, wrong = rest.new_zeros((len(rest), len(shape))), (rest < 0) | (0 in shape)
    for axis in order:
        if shape[axis] > 1 and strides[axis]:
            out[:, axis], rest = rest // strides[axis], rest % strides[axis]
            wrong |= out[:, axis] >= shape[axis]
    return out, _first(wrong | (rest != 0))


def _first(flags: Any) -> list[int]:
    return flags.nonzero()[:1, 0].tolist()
