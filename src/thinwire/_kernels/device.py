"""All that codecs and collectives ask of the processor that holds their buffers.

A buffer is a NumPy array on the host, and a contiguous torch tensor on a GPU. Shared code slices
buffers and uses operators on them, which both kinds understand, and does the rest through here.
Tables, such as a layout's segments, are always NumPy arrays. A GPU only queues its work: nothing
here waits for it, except `download` and the first use of a table.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from thinwire._kernels.dtypes import Array, Buffer, DType
from thinwire._kernels.formats import Norm, SparseFormat, TileFormat
from thinwire._kernels.layout import Blend, Layout
from thinwire._kernels.matrices import Matrices, Side

# A bool, or a flat buffer of them that must all be true.
type Flags = Any


class Device(Hashable, Protocol):
    is_host: bool

    def empty(self, shape: int | tuple[int, ...], dtype: DType) -> Buffer: ...

    def zeros(self, shape: int | tuple[int, ...], dtype: DType) -> Buffer: ...

    def cast(self, buffer: Buffer, dtype: DType) -> Buffer:
        """`buffer` as `dtype`; itself if it has that dtype."""

    def put(self, values: Buffer | float) -> Buffer:
        """Values from any device, as an operand on this one."""

    def table(self, array: Array) -> Buffer:
        """As `put`, but copied only once, for an array that never changes."""

    def download(self, buffer: Buffer) -> Array:
        """The values on the host."""

    def concatenate(self, buffers: Sequence[Buffer]) -> Buffer: ...

    def where(self, condition: Buffer, yes: Buffer | float, no: Buffer) -> Buffer: ...

    def isfinite(self, buffer: Buffer) -> Buffer: ...

    def all_true(self, flags: Sequence[Flags]) -> Buffer:
        """One boolean on this device, from flags on any."""

    def copy_segments(self, source: Buffer, layout: Layout, chosen: Buffer, out: Buffer) -> None:
        """Copy the chosen segments from one state buffer to another."""

    def idle_segments(self, values: Buffer, layout: Layout) -> Buffer:
        """Which segments hold nothing but zeros."""

    def scan(
        self,
        values: Buffer,
        layout: Layout,
        tiles: TileFormat | None = None,
        payload: Buffer = ...,
        seed: int = 0,
        *,
        blend: Blend | None = None,
        norm: Norm | None = None,
        masks: bool = False,
    ) -> Buffer:
        """In one pass: apply `blend`, store `tiles`, and return the parts of `norm` in float64.

        `masks` also writes the row masks of `values`, which saves a GPU a launch.
        """

    def at_most(self, parts: Buffer, limit: float) -> Flags:
        """Whether none of a scan's `parts` is above `limit`, or NaN."""

    def write_row_masks(
        self, values: Buffer, layout: Layout, payload: Buffer, merged: Buffer | None
    ) -> None:
        """Fill in the masks. If `values` is the mean of `merged`, cancelled rows stay shown."""

    def write_norms(
        self, values: Buffer, layout: Layout, norm: Norm, parts: Buffer, payload: Buffer
    ) -> None:
        """Begin each segment's bytes with its norm, or with NaN if a value is not finite."""

    def decode_tiles(
        self,
        tiles: TileFormat,
        payloads: Buffer,
        sources: Array,
        layout: Layout,
        out: Buffer,
        subtract: bool,
    ) -> Flags:
        """Write or subtract the weighted mean of `payloads`; say whether the result is finite."""

    def reply_tiles(
        self,
        tiles: TileFormat,
        payloads: Buffer,
        sources: Array,
        layout: Layout,
        scratch: Buffer,
        payload: Buffer,
        seed: int,
    ) -> Flags:
        """As `decode_tiles`, but encode the mean, with its masks. For formats with no norm.

        The mean may pass through `scratch`.
        """

    def encode_topk(
        self, values: Buffer, layout: Layout, shares: Array, stored: DType, payload: Buffer
    ) -> None:
        """Store the values of largest magnitude in each segment, and their positions."""

    def encode_randomk(
        self,
        values: Buffer,
        layout: Layout,
        shares: Array,
        stored: DType,
        payload: Buffer,
        seed: int,
    ) -> None:
        """Store the values at the positions that `seed` draws."""

    def mark_not_finite(
        self, layout: Layout, parts: Buffer, stored: DType, payload: Buffer
    ) -> None:
        """Begin a segment's bytes with NaN if one of its parts of the max norm is not finite."""

    def decode_sparse(
        self,
        sent_as: SparseFormat,
        payloads: Buffer,
        sources: Array,
        layout: Layout,
        shares: Array,
        out: Buffer,
        subtract: bool,
    ) -> Flags:
        """As `decode_tiles`."""

    def pack_ternary(
        self, staged: Buffer, places: Layout, layout: Layout, shares: Array, payload: Buffer
    ) -> None:
        """Turn a payload of top-k in bfloat16, which lies as `places` says, into a ternary one."""

    def unpack_ternary(
        self, payloads: Buffer, places: Layout, layout: Layout, shares: Array, staged: Buffer
    ) -> None:
        """Undo `pack_ternary`, for each row."""

    def land(
        self,
        weights: Buffer,
        shared: Buffer,
        mean: Buffer | None,
        own: Buffer,
        rules: Buffer,
        row: int,
    ) -> Flags:
        """Move a shared point, and weights that lead it. `own` is replaced by their new lead.

        A row of `rules` has `gain`, `absorbed`, `kept` and `limit`. The point takes a step of
        `gain * mean`, up to `limit`. The lead loses `own`, which was sent; then `absorbed` times
        the step, as far as it already went that way; and of the rest it keeps `kept`. It is
        measured from the point in the weights' dtype, so that rounding is not taken for news.

        The point stays finite, and weights that are not go back to it. Say whether all were.
        Without a `mean` nothing moves, and `own` just gets the lead.
        """

    def project_rows(
        self, values: Buffer, blend: Blend | None, matrices: Matrices, right: Buffer, left: Buffer
    ) -> None:
        """Apply `blend`, or without one take a state buffer; and write the result @ right.T."""

    def project_columns(
        self, state: Buffer, matrices: Matrices, left: Buffer, right: Buffer
    ) -> None:
        """Write left.T @ the matrices in a state buffer."""

    def orthonormalise(self, factors: Buffer, matrices: Matrices, side: Side) -> Buffer:
        """Orthonormal vectors that span what each factor's do, with the same bits everywhere."""

    def expand(
        self, left: Buffer, right: Buffer, matrices: Matrices, out: Buffer, subtract: bool
    ) -> Flags:
        """Write left @ right, or subtract it from a state buffer, as `decode_tiles` does."""

    def hash_ids(self, ids: Buffer, dtype: DType, mixes: bool, modulo: int, seed: int) -> Buffer:
        """Buckets in `dtype`, by SplitMix64 if `mixes`, or else by Caffe2's hash."""
