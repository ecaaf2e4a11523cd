"""BytePS's topk."""

from dataclasses import dataclass

from thinwire._kernels.cpu import elias_fano, topk
from thinwire._kernels.cpu.sparse_decoder import SparseCode
from thinwire._kernels.cpu.tile_encoder import scan
from thinwire._kernels.dtypes import Array, DType
from thinwire._kernels.layout import Blend, Layout
from thinwire.codecs.sparse import SparseCodec, plan
from thinwire.errors import DecodeError


@dataclass(frozen=True)
class TopK(SparseCodec):
    """Keep the `k` values of largest magnitude; the others decode to zero.

    `k` is a count, or below 1 a fraction of the length, rounded down but at least one value. 1.0
    could be either, and is refused. Ties go to the lowest position, and NaN ranks above infinity.
    `dtype`, such as "float16", sends wider floats in that type. The codec is biased; see
    `ErrorFeedback`.
    """

    name = "topk"

    def sparse_code(self, dtype: DType) -> SparseCode:
        return SparseCode(elias_fano.locate, self.stored_dtype(dtype), scales=False)

    def shares(self, segments: Array) -> Array:
        shares = super().shares(segments)
        planned = elias_fano.plan(segments["count"], shares["kept"])
        shares["low_bits"], shares["position_bytes"] = planned
        return shares

    def encode(
        self,
        values: Array,
        layout: Layout,
        payload: Array,
        seed: int,
        blend: Blend | None = None,
        merged: Array | None = None,
    ) -> None:
        if blend is not None:
            scan(values, layout, blend=blend)
            values, layout = blend.result, layout.packed
        shares, code = plan(self, layout)
        topk.encode(values, layout, shares, code.stored, payload)

    def check(self, payload: Array, layout: Layout) -> None:
        shares, _ = plan(self, layout)
        if not elias_fano.is_valid(payload, layout, shares):
            raise DecodeError(
                f"the positions are malformed: expected {shares['kept'].sum()} "
                f"in ascending order, all below {layout.count}"
            )
