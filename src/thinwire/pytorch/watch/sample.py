"""A fixed sample of each tensor's entries, and the tiles that they are coded in."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BYTE, FLOAT32, Array
from thinwire._kernels.layout import TILE, one_source, starts_of
from thinwire.arrays.interop import as_buffer, as_tensor
from thinwire.codecs import wire
from thinwire.codecs.base import Codec
from thinwire.collectives.shards import Placed

_TILE_SHARE, _FEWEST_TILES, _MOST_TILES = 1 / 4, 16, 64
_ENTRIES_PER_TILE = 16
# These two steps fall in with no length of row, so every column gets its turn.
_GOLDEN_RATIO, _ODD_STEP = 0.6180339887498949, 159


class Sample:
    """`sizes` has each tensor's number of values, or 0 to leave it out."""

    def __init__(self, sizes: Sequence[int], place: torch.device) -> None:
        self._place, self._whole_tiles = place, np.array(sizes, np.int64) // TILE
        wanted = (self._whole_tiles * _TILE_SHARE).clip(_FEWEST_TILES, _MOST_TILES)
        self._tiles = wanted.astype(np.int64) * (self._whole_tiles > 0)
        self._first_tiles = starts_of(self._tiles)
        self.tensors = np.repeat(np.arange(len(sizes)), self._tiles * _ENTRIES_PER_TILE)
        numbers = np.arange(len(self.tensors))
        places = numbers // _ENTRIES_PER_TILE * TILE + numbers * _ODD_STEP % TILE
        self._entries = torch.from_numpy(places).to(place)
        self._sources: dict[tuple[Placed, ...], tuple[Tensor, Tensor]] = {}

    def sums(self, entries: Array) -> Array:
        """Each tensor's sum of a number per entry."""
        return np.bincount(self.tensors, entries, len(self._tiles))

    def blank_tiles(self, fill: float) -> Tensor:
        shape = int(self._tiles.sum()), TILE
        return torch.full(shape, fill, dtype=torch.float32, device=self._place)

    def take(self, flat: Tensor, placed: Sequence[Placed], tiles: Tensor) -> None:
        """Copy the sampled tiles of the tensors in `flat` to their rows of `tiles`."""
        if (key := tuple(placed)) not in self._sources:
            rows, starts = np.hstack([np.zeros((2, 0), np.int64), *map(self._locate, placed)])
            self._sources[key] = (
                tiles.new_tensor(rows, dtype=torch.int64),
                flat.new_tensor(starts, dtype=torch.int64),
            )
        rows, starts = self._sources[key]
        if len(rows):
            tiles.index_copy_(0, rows, flat.unfold(0, TILE, 1).index_select(0, starts).to(tiles))

    def _locate(self, placed: Placed) -> Array:
        """One tile from each of some equal parts of the tensor: its row, and where it starts."""
        if placed.tensor >= len(self._tiles):
            return np.zeros((2, 0), np.int64)
        parts = np.arange(self._tiles[placed.tensor])
        where = (parts + parts * _GOLDEN_RATIO % 1) / max(len(parts), 1)
        starts = placed.start + (where * self._whole_tiles[placed.tensor]).astype(np.int64) * TILE
        return np.stack([self._first_tiles[placed.tensor] + parts, starts])

    def entries(self, tiles: Tensor) -> Tensor:
        return tiles.view(-1).index_select(0, self._entries)

    def entries_after(self, codec: Codec, tiles: Tensor, seed: int) -> Tensor:
        """What a round trip through `codec` makes of the entries."""
        values = as_buffer(tiles.view(-1))
        device, layout = device_of(values), wire.format_of(codec, FLOAT32, (len(values),)).layout
        payload, decoded = device.empty(layout.nbytes, BYTE), device.empty(len(values), FLOAT32)
        codec.encode(values, layout, payload, seed)
        codec.decode(payload[None], one_source(seed), layout, decoded)
        return self.entries(as_tensor(decoded).to(self._place))
