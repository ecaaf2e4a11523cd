"""BytePS's randomk, without its repeats, its bias or its indices."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from thinwire._kernels.cpu import randomk
from thinwire._kernels.cpu.sparse_decoder import SparseCode
from thinwire._kernels.cpu.tile_encoder import scan
from thinwire._kernels.dtypes import FLOATS, Array, DType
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
    shares_seed = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle(unbiased=flag("unbiased", self.unbiased))

    def under_feedback(self) -> Self:
        return replace(self, unbiased=False)

    def for_reply(self) -> Self:
        return self.under_feedback()  # the mean is scaled already, and at these same positions

    def sparse_code(self, dtype: DType) -> SparseCode:
        return SparseCode(randomk.locate, self.stored_dtype(dtype), scales=self.unbiased)

    def encode(
        self,
        values: Array,
        layout: Layout,
        payload: Array,
        seed: int,
        blend: Blend | None = None,
        merged: Array | None = None,
    ) -> None:
        must_look = blend is not None or (layout.between_ranks and layout.dtype in FLOATS)
        largest = scan(values, layout, blend=blend, norm="max") if must_look else None
        if blend is not None:
            values, layout = blend.result, layout.packed
        shares, code = plan(self, layout)
        randomk.encode(values, layout, shares, code.stored, payload, seed)
        if largest is not None and not (finite := np.isfinite(largest)).all():
            # The draw may have missed the culprit, so NaN replaces the segment's first value.
            starts = layout.segments["offset"][layout.task_segments[~finite]]
            nan = np.full(1, np.nan, code.stored).view(np.uint8)
            payload[starts[:, None] + np.arange(len(nan))] = nan
