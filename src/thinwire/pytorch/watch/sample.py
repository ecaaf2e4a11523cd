"""A fixed sample of each tensor's entries, and the tiles that they are coded in."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BYTE, FLOAT32, Array
from thinwire._kernels.layout import TILE, one_source, row_length, starts_of
from thinwire.arrays.interop import as_buffer, as_tensor
from thinwire.codecs import wire
from thinwire.codecs.base import Codec
from thinwire.codecs.plan import Placed

_RUN = 16  # neighbouring entries that are taken together, so that few tiles are coded
_MOST_COLUMNS, _MOST_ROWS = 1 << 14, 1 << 12
# Steps of these sizes never keep meeting the same rows or columns.
_GOLDEN_RATIO, _ODD_STEP = 0.6180339887498949, 159


def positions(shape: tuple[int, ...]) -> Array:
    """The entries of a tensor's sample. One feature is a column, and one output is a row.

    So every column has an entry, and so has every row that shares a tile with another.
    """
    total, width = math.prod(shape), row_length(shape)
    if total < TILE:
        return np.zeros(0, np.int64)
    height = total // width
    wanted = max(TILE, min(total // 64, 1024), min(2 * width, 2048), min(width, _MOST_COLUMNS))
    runs = np.arange(-(-wanted // _RUN))
    rows = ((runs + runs * _GOLDEN_RATIO % 1) * height / len(runs)).astype(np.int64)
    firsts = runs * max(width, len(runs) * _RUN) // len(runs)
    chosen = (rows[:, None] * width + (firsts[:, None] + np.arange(_RUN)) % width).ravel()
    if width % TILE and height <= _MOST_ROWS:
        starts = np.arange(height) * width
        in_first_tile = np.arange(height) * _ODD_STEP % np.minimum(width, TILE - starts % TILE)
        chosen = np.append(chosen, starts + in_first_tile)
    return np.unique(chosen)


def _choose(shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Where the sample's tiles start, and each entry's place once those lie end to end."""
    entries = positions(shape)
    # A short last tile is filled up with the values before it.
    own_starts = np.minimum(entries - entries % TILE, math.prod(shape) - TILE)
    starts, tiles = np.unique(own_starts, return_inverse=True)
    return starts, tiles * TILE + entries - own_starts


class Sample:
    """A tensor whose shape is given as `(0,)` is left out."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], place: torch.device) -> None:
        chosen = [_choose(shape) for shape in shapes]
        self._place, self._starts = place, [starts for starts, _ in chosen]
        self._tiles = np.array([len(each) for each in self._starts], np.int64)
        self._first_tiles = starts_of(self._tiles)
        self.tensors = np.repeat(np.arange(len(shapes)), [len(each) for _, each in chosen])
        places = np.concatenate([each for _, each in chosen])
        self._entries = torch.from_numpy(places + TILE * self._first_tiles[self.tensors]).to(place)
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
        """The rows of a tensor's tiles, and where they start in its buffer."""
        if placed.tensor >= len(self._tiles):
            return np.zeros((2, 0), np.int64)
        starts = placed.start + self._starts[placed.tensor]
        return np.stack([self._first_tiles[placed.tensor] + np.arange(len(starts)), starts])

    def entries(self, tiles: Tensor) -> Tensor:
        return tiles.view(-1).index_select(0, self._entries)

    def for_entries(self, per_tile: Tensor) -> Tensor:
        return per_tile.index_select(0, self._entries // TILE)

    def squared_errors(self, codec: Codec, tiles: Tensor, seed: int) -> Tensor:
        """Of a round trip of the tiles through `codec`."""
        values = as_buffer(tiles.view(-1))
        device, layout = device_of(values), wire.format_of(codec, FLOAT32, (len(values),)).layout
        payload, decoded = device.empty(layout.nbytes, BYTE), device.empty(len(values), FLOAT32)
        codec.encode(values, layout, payload, seed)
        codec.decode(payload[None], one_source(seed), layout, decoded)
        return as_tensor(decoded).to(self._place).view_as(tiles).sub_(tiles).square_()
