"""Sorting entries, and merging those with equal coordinates."""

import sys
from typing import Any

import numpy as np

from thinwire._kernels.dtypes import FLOATS, INTEGERS, Array
from thinwire.arrays.interop import as_numpy, check_dtype, is_tensor, like
from thinwire.arrays.sparse.coordinates import as_coords, check_one_value_per_row
from thinwire.arrays.sparse.order import Order

_VALUE_DTYPES = dict.fromkeys(
    (*FLOATS, *INTEGERS, *map(np.dtype, ("complex64", "complex128", "bool")))
)


def sort(coords: Any, values: Any) -> tuple[Any, Any]:
    """New `(coords, values)`, ordered by axis 0 first; equal coordinates keep their order.

    `coords` holds any integers and has shape `(nnz, rank)`; `values` has shape `(nnz, ...)`.
    Gradients flow through values that require them.
    """
    rows, data = _checked(coords, values)
    if isinstance(data, np.ndarray):
        order = Order(rows, merged=False, values=data)
        moved = like(order.gather(data), values)
    else:
        order = Order(rows, merged=False)
        moved = data[like(order.positions(), data)]
    return like(order.coords(), coords), moved


def coalesce(coords: Any, values: Any) -> tuple[Any, Any]:
    """New `(coords, values)`, ordered as by `sort`, with the values of equal coordinates summed.

    Floats are added in input order in float64 and rounded once, so the result has the same bits at
    any thread count. Integers wrap, and booleans are or-ed. An entry that sums to zero is kept.
    Gradients flow through values that require them.
    """
    rows, data = _checked(coords, values)
    if isinstance(data, np.ndarray):
        order = Order(rows, merged=True, values=data)
        sums = like(order.sum(data), values)
    else:
        order = Order(rows, merged=True)
        sums = _sum_in_pytorch(order, data)
    return like(order.coords(), coords), sums


def _checked(coords: Any, values: Any) -> tuple[Array, Any]:
    """Both as NumPy arrays, except values that must stay on their device or in their graph."""
    rows = as_coords(coords)
    if not (is_tensor(values) and (values.requires_grad or not values.is_cpu)):
        values = as_numpy(values)
        check_dtype(values.dtype, _VALUE_DTYPES, "the dtype of values")
    check_one_value_per_row(rows, values)
    return rows, values


def _sum_in_pytorch(order: Order, values: Any) -> Any:
    torch = sys.modules["torch"]
    addends = values[like(order.positions(), values)]
    if values.is_floating_point() or values.is_complex():
        addends = addends.to(torch.promote_types(values.dtype, torch.float64))
    # Unlike index_add, this sums in a fixed order on a GPU too.
    runs = like(order.run_numbers()[None], values)
    entries = torch.sparse_coo_tensor(runs, addends, addends.shape, check_invariants=False)
    return entries.coalesce().values().to(values.dtype)
