"""What every routine asks of its coordinates."""

from typing import Any

from thinwire._kernels.dtypes import INTEGERS, Array
from thinwire.arrays.integers import INT64
from thinwire.arrays.interop import as_numpy, check_dtype


def as_integers(x: Any, name: str) -> Array:
    """`x` as a NumPy array, which must hold integers."""
    array = as_numpy(x)
    if array.dtype != INT64:
        if not array.size and isinstance(x, list | tuple | range):
            return array.astype(INT64)  # NumPy takes an empty list for floats
        check_dtype(array.dtype, INTEGERS, f"the dtype of {name}")
    return array


def as_coords(coords: Any) -> Array:
    """`coords` as a NumPy array of integers with one row per entry."""
    array = as_integers(coords, "coords")
    if array.ndim != 2:
        hint = "; pass ids[:, None] for plain ids" if array.ndim == 1 else ""
        raise ValueError(f"coords must have shape (nnz, rank), not {array.shape}{hint}")
    return array


def check_one_value_per_row(rows: Array, values: Any) -> None:
    """Refuse values that do not pair up with the rows of coordinates."""
    if values.shape[:1] != rows.shape[:1]:
        raise ValueError(
            f"coords of shape (nnz, rank) = {rows.shape} need values of shape "
            f"({len(rows)}, ...), not {tuple(values.shape)}"
        )
