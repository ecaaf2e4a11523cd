"""Which recipe each tensor of a model gets."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thinwire._kernels.dtypes import Array
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.recipe import Recipe
from thinwire.codecs.rotated import Rotated

# A tensor smaller than this would be mostly padding in a tile, and costs next to nothing.
TINY = 128
# A codec that was asked for by name may be a coarse one, which would ruin biases and norms.
SMALL = 1024
# The output layer gets more bits if it has up to so many values, or this share of the model.
_CHEAP_OUTPUT, _CHEAP_SHARE = 1 << 16, 1 / 16

_FINE = Recipe(Rotated(bits=4))


class Policy(NamedTuple):
    """Tensors get `recipe`, except that tiny ones travel as they are, and `fine` ones in 4 bits."""

    recipe: Recipe
    plain_below: int = 0
    fine: tuple[int, ...] = ()

    def divide(self, segments: Array) -> list[tuple[Recipe, Array]]:
        """Each recipe that is in use, with a mask of its segments."""
        plain = segments["total"] < self.plain_below
        fine = np.isin(segments["tensor"], self.fine) & ~plain & (self.recipe != _FINE)
        uncompressed = Recipe(Uncompressed(), momentum=self.recipe.momentum)
        parts = (self.recipe, ~plain & ~fine), (_FINE, fine), (uncompressed, plain)
        return [(recipe, chosen) for recipe, chosen in parts if chosen.any()]


UNCOMPRESSED = Policy(Recipe(Uncompressed()))


def default_policy(shapes: Sequence[Sequence[int]], quantisations: int) -> Policy:
    """The fewest bits that keep the loss; docs/benchmarks/loss.md has the evidence.

    The noise adds up each time that a value is quantised, and a further bit quarters it.
    """
    sizes = [math.prod(shape) for shape in shapes]
    last_matrix = [tensor for tensor, shape in enumerate(shapes) if len(shape) > 1][-1:]
    affordable = max(_CHEAP_OUTPUT, _CHEAP_SHARE * sum(sizes))
    fine = [tensor for tensor, size in enumerate(sizes) if size <= SMALL]
    fine += [tensor for tensor in last_matrix if sizes[tensor] <= affordable]
    return Policy(Recipe(Rotated(min(max(1 + quantisations, 2), 4))), TINY, tuple(fine))
