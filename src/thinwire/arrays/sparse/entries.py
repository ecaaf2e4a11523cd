"""Sorting entries, and merging those with equal coordinates."""

import sys
from typing import Any

from thinwire._kernels.dtypes import COMPLEXES, FLOAT64, INTEGERS, REALS
from thinwire.arrays.copying import copied
from thinwire.arrays.integers import could_wrap, refuse_wrapped
from thinwire.arrays.interop import as_dtype, as_numpy, check_dtype, dense, is_tensor, like, stays
from thinwire.arrays.sparse.coordinates import as_coords, check_one_value_per_row
from thinwire.arrays.sparse.on_device import DeviceOrder
from thinwire.arrays.sparse.order import Order, copy_if_ordered
from thinwire.arrays.uncompiled import uncompiled

_VALUE_DTYPES = dict.fromkeys(REALS + COMPLEXES)


@uncompiled
def sort(coords: Any, values: Any) -> tuple[Any, Any]:
    """New `(coords, values)`, ordered by axis 0 first; equal coordinates keep their order.

    `coords` holds any integers and has shape `(nnz, rank)`; `values` has shape `(nnz, ...)`.
    Gradients flow through values that require them.
    """
    return _ordered(coords, values, merged=False)


@uncompiled
def coalesce(coords: Any, values: Any) -> tuple[Any, Any]:
    """New `(coords, values)`, ordered as by `sort`, with the values of equal coordinates summed.

    Floats are added in input order in float64 and rounded once, so the result has the same bits at
    any thread count. Booleans are or-ed, and an integer sum that does not fit raises
    `OverflowError`. An entry that sums to zero is kept. Gradients flow through values that require
    them.
    """
    merged, sums = _ordered(coords, values, merged=True)
    if (repeats := len(values) - len(sums)) and (dtype := as_dtype(sums.dtype)) in INTEGERS:
        if stays(values):
            refuse_wrapped(sums.double(), _ordered(coords, values.double(), True)[1], dtype)
        elif could_wrap(addends := as_numpy(values), repeats + 1):
            float_sums = _ordered(coords, addends.astype(FLOAT64), True)[1]
            refuse_wrapped(as_numpy(sums), float_sums, dtype)
    return merged, sums


def _ordered(coords: Any, values: Any, merged: bool) -> tuple[Any, Any]:
    rows = as_coords(coords)
    on_device = is_tensor(rows) and stays(values)
    order: Order | DeviceOrder
    if on_device or (is_tensor(values) and (values.requires_grad or not values.is_cpu)):
        # These must stay on their device, or in their graph.
        check_one_value_per_row(rows, dense(values))
        order = DeviceOrder(rows, merged) if on_device else Order(as_numpy(rows), merged)
        result = _move_in_pytorch(order, values, merged)
    else:
        data = as_numpy(values)
        check_dtype(data.dtype, _VALUE_DTYPES, "the dtype of values")
        check_one_value_per_row(rows, data)
        rows = as_numpy(rows)
        if not merged and (ordered := copy_if_ordered(rows)) is not None:
            return like(ordered, coords), like(copied(data), values)
        order = Order(rows, merged, data)
        result = like(order.sum(data) if merged else order.gather(data), values)
    return like(order.coords(), coords), result


def _move_in_pytorch(order: Order | DeviceOrder, values: Any, merged: bool) -> Any:
    torch = sys.modules["torch"]
    # PyTorch has few operations for these, and signed integers wrap to the same bits.
    if values.dtype in (torch.uint16, torch.uint32, torch.uint64):
        signed = values.view(getattr(torch, f"int{8 * values.itemsize}"))
        return _move_in_pytorch(order, signed, merged).view(values.dtype)
    moved = values[like(order.positions(), values)]
    return _sum_in_pytorch(order, moved) if merged else moved


def _sum_in_pytorch(order: Order | DeviceOrder, values: Any) -> Any:
    torch = sys.modules["torch"]
    wide = values.dtype
    if values.is_floating_point() or values.is_complex():
        wide = torch.promote_types(wide, torch.float64)
    # Unlike index_add, this sums in a fixed order on a GPU too.
    runs = like(order.run_numbers()[None], values)
    entries = torch.sparse_coo_tensor(runs, values.to(wide), values.shape, check_invariants=False)
    return entries.coalesce().values().to(values.dtype)
