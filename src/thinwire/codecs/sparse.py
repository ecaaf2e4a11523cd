"""The base of codecs that send `k` of the values."""

from abc import abstractmethod
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np

from thinwire._kernels.device import Flags
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import FLOATS, INTEGERS, Array, Buffer, DType
from thinwire._kernels.formats import SHARE, SparseFormat
from thinwire._kernels.layout import Layout
from thinwire.codecs.base import Codec
from thinwire.codecs.settings import float_name, number

_MAX_COUNT = 2**63 - 1


def _fraction_or_count(value: object) -> int | float:
    if isinstance(value, str) and value.rstrip().endswith("%"):
        percent = number("k", value.rstrip().removesuffix("%"))
        if not 0 < percent < 100:
            raise ValueError(f"k must be above 0% and below 100%, not {value!r}")
        value = float(Decimal(str(percent)) / 100)  # which may round to 0
    # A float32 0.29 is meant as 0.29, which widening it would lose.
    k = number("k", str(value) if isinstance(value, np.floating) else value)
    if k == 1 and isinstance(k, float):
        raise ValueError(
            f"k={value!r} could mean one value or all of them: write k=1 for one, "
            "or a count no less than the length for all"
        )
    if 0 < k < 1:
        return k
    if 1 <= k <= _MAX_COUNT and k == int(k):
        return int(k)
    raise ValueError(f"k must be a fraction between 0 and 1 or a whole count, not {value!r}")


def _kept(k: int | float, segments: Array) -> Array:
    """How many values each segment keeps: its share of what its whole tensor would."""
    total = segments["total"]
    if isinstance(k, int):
        whole = np.minimum(total, k)
    else:
        # The most whose quotient is within k. The product alone makes 0.29 of 100 fall short of 29.
        whole = np.rint(total * k).astype(np.int64)
        whole -= whole / total > k
    whole, begin = whole.astype(object), segments["position"]  # products may pass 64 bits
    shares = whole * (begin + segments["count"]) // total - whole * begin // total
    return np.maximum(shares.astype(np.int64), 1)


@dataclass(frozen=True)
class SparseCodec(Codec):
    k: int | float
    dtype: Any = field(default=None, kw_only=True)

    dtypes = FLOATS + INTEGERS
    recordable = "encode", "step", "decode"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle(k=_fraction_or_count(self.k))
        if self.dtype is not None:
            self.settle(dtype=float_name("dtype", self.dtype))

    @abstractmethod
    def sparse_format(self, dtype: DType) -> SparseFormat:
        """How values of `dtype` are sent."""

    def stored_dtype(self, dtype: DType) -> DType:
        """The type in which values of `dtype` travel."""
        if self.dtype is None or dtype not in FLOATS:
            return dtype
        narrow = np.dtype(self.dtype)
        return narrow if narrow.itemsize < dtype.itemsize else dtype

    def shares(self, segments: Array) -> Array:
        """Each segment's `SHARE`."""
        shares = np.zeros(len(segments), SHARE)
        shares["kept"] = _kept(self.k, segments)
        return shares

    def sizes(self, segments: Array, dtype: DType) -> Array:
        shares = self.shares(segments)
        return shares["position_bytes"] + shares["kept"] * self.stored_dtype(dtype).itemsize

    def decode(
        self, payloads: Buffer, sources: Array, layout: Layout, out: Buffer, subtract: bool = False
    ) -> Flags:
        shares, sent_as = plan(self, layout)
        return device_of(out).decode_sparse(
            sent_as, payloads, sources, layout, shares, out, subtract
        )


def plan(codec: SparseCodec, layout: Layout) -> tuple[Array, SparseFormat]:
    """What kernels need to know of a codec. Layouts last from step to step, so it is kept."""
    if (known := layout.plans.get(codec)) is None:
        known = codec.shares(layout.segments), codec.sparse_format(layout.dtype)
        layout.plans[codec] = known
    return known
