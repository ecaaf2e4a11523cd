"""Codecs that send plain floats."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire._kernels import formats
from thinwire._kernels.dtypes import DType
from thinwire._kernels.formats import TileFormat
from thinwire.codecs.dense import DenseCodec
from thinwire.codecs.settings import float_name


@dataclass(frozen=True)
class Cast(DenseCodec):
    """Round to `dtype`: "bfloat16", "float16" or "float32".

    Values that are already that narrow travel unchanged. Under "float16", magnitudes past 65504
    become infinite, as in any cast.
    """

    dtype: Any = "bfloat16"

    name = "cast"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle(dtype=float_name("dtype", self.dtype))

    def tile_format(self, dtype: DType) -> TileFormat:
        stored = np.dtype(self.dtype)
        return formats.cast(stored if stored.itemsize < dtype.itemsize else dtype, dtype)


@dataclass(frozen=True)
class Uncompressed(DenseCodec):
    """Send values as they are."""

    name = "none"
    two_way = False

    def tile_format(self, dtype: DType) -> TileFormat:
        return formats.cast(dtype, dtype)
