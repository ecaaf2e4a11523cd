"""The noise of a codec that the user named, with a warning where it is harmful."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from thinwire._kernels.dtypes import Array
from thinwire.codecs.plan import Placed
from thinwire.collectives.engine import Engine
from thinwire.pytorch.watch.base import Watch

# Under Rotated(3), tensors that cost a job several percent of its loss lay above this.
_HARMFUL = 0.3
_FEWEST_LOOKS = 5


class NamedWatch(Watch):
    """Compares the mean that the exchange delivers with the exact one."""

    rows, needs_means = 2, True
    # It only informs, and a codec may have been named for its few bytes.
    first_look, pace, longest_gap = 8, 4, 120

    def __init__(
        self,
        names: Sequence[str],
        shapes: Sequence[tuple[int, ...]],
        engine: Engine,
        place: torch.device,
        codec: str,
    ) -> None:
        super().__init__(shapes, engine, place)
        self._names, self._codec = names, codec
        self._warned, self._judged_looks = np.zeros(len(names), bool), 0
        self._delivered: Tensor | None = None

    def noise(self) -> Array:
        return self._noise_of(*self._evidence.powers[0])

    def begin_step(self) -> None:
        super().begin_step()
        # NaN leaves a tensor out of a look in which it gets no mean.
        self._delivered = self._sample.blank_tiles(math.nan) if self.is_looking else None

    def see_mean(self, flat: Tensor, placed: Sequence[Placed]) -> None:
        assert self._delivered is not None
        self._sample.take(flat, placed, self._delivered)

    def _seen(self, tiles: Tensor, seed: int) -> list[Tensor]:
        assert self._delivered is not None
        return [self._sample.entries(each) for each in (tiles, self._delivered)]

    def _powers(self, seen: Array) -> Array:
        exact, delivered = seen
        return np.square([exact, delivered - exact])

    def _act(self) -> None:
        if self._evidence.looks.sum() == self._judged_looks:
            return
        self._judged_looks, noise = self._evidence.looks.sum(), self.noise()
        harmed = (noise > _HARMFUL) & (self._evidence.looks >= _FEWEST_LOOKS) & ~self._warned
        self._warned |= harmed
        if names := ", ".join(
            f"{self._names[i]} ({noise[i]:.0%})" for i in np.flatnonzero(harmed).tolist()
        ):
            warnings.warn(
                f"under {self._codec}, noise is much of a typical entry's gradient in {names}, "
                "which can raise the loss; name no codec, and thinwire gives each tensor the bits "
                "that it needs",
                stacklevel=1,
            )
