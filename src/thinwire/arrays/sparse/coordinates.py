"""What every routine asks of its coordinates."""

from typing import Any

from thinwire._kernels.dtypes import INTEGERS, Buffer
from thinwire.arrays.integers import INT64
from thinwire.arrays.interop import as_buffer, as_numpy, check_dtype, dtype_of


def as_integers(x: Any, name: str) -> Buffer:
    """`x` as a NumPy array or a tensor on a GPU, which must hold integers."""
    array = as_buffer(x)
    if (dtype := dtype_of(array)) != INT64:
        if isinstance(x, list | tuple | range) and not array.size:
            return array.astype(INT64)  # NumPy takes an empty list for floats
        check_dtype(dtype, INTEGERS, f"the dtype of {name}")
        if dtype == "uint64":  # which PyTorch can neither compute with nor widen
            return as_numpy(array)
    return array


def as_coords(coords: Any) -> Buffer:
    """`coords` as a buffer of integers with one row per entry."""
    array = as_integers(coords, "coords")
    if array.ndim != 2:
        hint = "; pass ids[:, None] for plain ids" if array.ndim == 1 else ""
        raise ValueError(f"coords must have shape (nnz, rank), not {tuple(array.shape)}{hint}")
    return array


def check_one_value_per_row(rows: Buffer, values: Any) -> None:
    """Refuse values that do not pair up with the rows of coordinates."""
    if values.shape[:1] != rows.shape[:1]:
        raise ValueError(
            f"coords of shape (nnz, rank) = {tuple(rows.shape)} need values of shape "
            f"({len(rows)}, ...), not {tuple(values.shape)}"
        )
