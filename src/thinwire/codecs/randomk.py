"""BytePS's randomk, without its repeats, its bias or its indices."""

from dataclasses import dataclass, field, replace
from typing import Self

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import FLOATS, Buffer, DType
from thinwire._kernels.formats import SparseFormat
from thinwire._kernels.layout import Blend, Layout
from thinwire.codecs.settings import flag
from thinwire.codecs.sparse import SparseCodec, plan


@dataclass(frozen=True)
class RandomK(SparseCodec):
    """Keep `k` values at distinct positions that the seed draws; the others decode to zero.

    `k` and `dtype` are as for `TopK`. Each of `n` positions is kept with probability `k / n`, and
    if `unbiased`, decodes to `n / k` times its value. That product is limited to the dtype's finite
    range, and integers get the nearest integer. `ErrorFeedback` turns the scaling off, since it
    would make the residual grow.
    """

    unbiased: bool = field(default=True, kw_only=True)

    name = "randomk"
    is_random = True
    shares_seed = reply_shares_seed = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle(unbiased=flag("unbiased", self.unbiased))

    def under_feedback(self) -> Self:
        return replace(self, unbiased=False)

    def for_reply(self) -> Self:
        return self.under_feedback()  # the mean is scaled already, and at these same positions

    def sparse_format(self, dtype: DType) -> SparseFormat:
        return SparseFormat(draws=True, stored=self.stored_dtype(dtype), scales=self.unbiased)

    def encode(
        self,
        values: Buffer,
        layout: Layout,
        payload: Buffer,
        seed: int,
        blend: Blend | None = None,
        merged: Buffer | None = None,
    ) -> None:
        device = device_of(values)
        must_look = blend is not None or (layout.between_ranks and layout.dtype in FLOATS)
        largest = device.scan(values, layout, blend=blend, norm="max") if must_look else None
        if blend is not None:
            values, layout = blend.result, layout.packed
        shares, sent_as = plan(self, layout)
        device.encode_randomk(values, layout, shares, sent_as.stored, payload, seed)
        if largest is not None:  # the draw may have missed the culprit
            device.mark_not_finite(layout, largest, sent_as.stored, payload)
