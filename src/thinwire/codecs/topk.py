"""BytePS's topk."""

from dataclasses import dataclass

from thinwire._kernels.cpu.sparse import elias_fano
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import Array, Buffer, DType
from thinwire._kernels.formats import SparseFormat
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

    def sparse_format(self, dtype: DType) -> SparseFormat:
        return SparseFormat(draws=False, stored=self.stored_dtype(dtype), scales=False)

    def shares(self, segments: Array) -> Array:
        shares = super().shares(segments)
        planned = elias_fano.plan(segments["count"], shares["kept"])
        shares["low_bits"], shares["position_bytes"] = planned
        return shares

    def telltales(self, segments: Array, dtype: DType) -> tuple[Array, Array, DType]:
        shares, stored = self.shares(segments), self.stored_dtype(dtype)
        return (
            segments["offset"] + shares["position_bytes"],
            shares["kept"] * stored.itemsize,
            stored,
        )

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
        if blend is not None:
            device.scan(values, layout, blend=blend)
            values, layout = blend.result, layout.packed
        shares, sent_as = plan(self, layout)
        device.encode_topk(values, layout, shares, sent_as.stored, payload)

    def check(self, payload: Array, layout: Layout) -> None:
        shares, _ = plan(self, layout)
        if not elias_fano.is_valid(payload, layout, shares):
            raise DecodeError(
                f"the positions are malformed: expected {shares['kept'].sum()} "
                f"in ascending order, all below {layout.count}"
            )
