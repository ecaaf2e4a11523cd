"""A matrix as the product of two thin ones: what `LowRank` sends."""

import functools
from dataclasses import dataclass

import numpy as np

from thinwire._kernels.device import Device, Flags
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import FLOAT64, Array, Buffer, DType, working
from thinwire._kernels.layout import TILE, Blend, Layout, segment_table, starts_of
from thinwire._kernels.matrices import Matrices
from thinwire.codecs.base import Codec
from thinwire.codecs.rotated import Rotated
from thinwire.codecs.settings import whole_setting


@dataclass(frozen=True)
class Factors(Codec):
    """Two factors of rank `rank`, each in `Rotated(bits)`; or the values, if that is no larger.

    The methods that encode and decode take one whole tensor, as in a packet. Between ranks the
    factors are averaged instead: see `low_rank.py`.
    """

    rank: int
    bits: int = 4

    name = "lowrank"
    is_random = needs_row_mask = masks_packets = True
    recordable = "step", "decode"
    plain_below = TILE // 2  # beside factors, small tensors would be most of the bytes

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settle(rank=whole_setting("rank", self.rank, 1, 128), bits=Rotated(self.bits).bits)

    @functools.cached_property
    def quantiser(self) -> Rotated:
        return Rotated(self.bits)

    def pays(self, count: int, columns: int) -> bool:
        """Whether factors take under half the values of such a matrix."""
        return 0 < 2 * self.rank * (count // max(columns, 1) + columns) < count

    def sizes(self, segments: Array, dtype: DType) -> Array:
        sizes = self.quantiser.sizes(segments, dtype)
        for i, (count, columns) in enumerate(segments[["count", "row"]].tolist()):
            if self.pays(count, columns):
                sizes[i] = self._factor_segments(count, columns, dtype)["nbytes"].sum()
        return sizes

    def _factor_segments(self, count: int, columns: int, dtype: DType) -> Array:
        left, right = count // columns * self.rank, columns * self.rank
        segments = segment_table([(0, left, 0, 0, left, self.rank), (0, right, 1, 0, right, 0)])
        segments["nbytes"] = self.quantiser.sizes(segments, working(dtype))
        segments["offset"] = starts_of(segments["nbytes"])
        return segments

    def encode(
        self,
        values: Buffer,
        layout: Layout,
        payload: Buffer,
        seed: int,
        blend: Blend | None = None,
        merged: Buffer | None = None,
    ) -> None:
        if not (plan := _plan(self, layout)):
            self.quantiser.encode(values, layout, payload, seed, blend, merged)
            return
        matrices, left_layout, right_layout = plan
        device, work = device_of(values), working(layout.dtype)
        if blend is None:
            zeros = device.zeros(layout.count, work)
            blend = Blend(device.zeros(1, FLOAT64), zeros, zeros)
        matrix, right = blend.result, small_noise(matrices, device)
        # A packet has no warm start, so it takes a second iteration.
        for _ in range(2):
            right = device.orthonormalise(right, matrices, "right")
            left = find_right(matrix, matrices, find_left(values, blend, matrices, right), right)
            values, blend = matrix, None
        self.quantiser.encode(left, left_layout, payload, seed)
        self.quantiser.encode(right, right_layout, payload, seed)

    def decode(
        self, payloads: Buffer, sources: Array, layout: Layout, out: Buffer, subtract: bool = False
    ) -> Flags:
        if not (plan := _plan(self, layout)):
            return self.quantiser.decode(payloads, sources, layout, out, subtract)
        (matrices, *layouts), device = plan, device_of(out)
        left, right = factors = [device.empty(each.count, each.dtype) for each in layouts]
        for factor, its_layout in zip(factors, layouts, strict=True):
            self.quantiser.decode(payloads, sources, its_layout, factor)
        return device.expand(left, right, matrices, out, subtract)


@functools.lru_cache(maxsize=256)
def _plan(codec: Factors, layout: Layout) -> tuple[Matrices, Layout, Layout] | None:
    if not layout.count or not codec.pays(layout.count, columns := int(layout.segments["row"][0])):
        return None
    segments, work = (
        codec._factor_segments(layout.count, columns, layout.dtype),
        working(layout.dtype),
    )
    return Matrices(layout, codec.rank), Layout(segments[:1], work), Layout(segments[1:], work)


def find_left(values: Buffer, blend: Blend | None, matrices: Matrices, right: Buffer) -> Buffer:
    """The first half of a power iteration: the blended matrices times the `right` factors."""
    device = device_of(values)
    left = device.empty(matrices.left_count, working(matrices.layout.dtype))
    device.project_rows(values, blend, matrices, right, left)
    return left


def find_right(blended: Buffer, matrices: Matrices, left: Buffer, right: Buffer) -> Buffer:
    """The second half: return `left` made orthonormal, and write the `right` that goes with it."""
    device = device_of(blended)
    left = device.orthonormalise(left, matrices, "left")
    device.project_columns(blended, matrices, left, right)
    return left


@functools.lru_cache(maxsize=1024)
def small_noise(matrices: Matrices, device: Device) -> Buffer:
    """Right factors of length 2^-10 with random signs, which depend on nothing but their tensor."""
    signs = [
        (0.5 - (np.random.PCG64(tensor).random_raw(matrices.rank * row) >> 63)) / 2**9 / row**0.5
        for tensor, row in matrices.layout.segments[["tensor", "row"]].tolist()
    ]
    return device.table(np.concatenate(signs).astype(working(matrices.layout.dtype)))
