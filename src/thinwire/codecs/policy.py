"""Which recipe each tensor of a model gets."""

from typing import NamedTuple

from thinwire._kernels.dtypes import Array
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.recipe import Recipe
from thinwire.codecs.rotated import Rotated

# Smaller tensors, mostly biases and norms, travel uncompressed: few bytes, much influence.
SMALL = 1024
# Beside low-rank factors they would be most of the bytes, so there the limit is half a tile.
TINY = 128


class Policy(NamedTuple):
    """Tensors get `recipe`, except that those under `plain_below` values travel as they are."""

    recipe: Recipe
    plain_below: int = 0

    def divide(self, segments: Array) -> list[tuple[Recipe, Array]]:
        """Each recipe that is in use, with a mask of its segments."""
        plain = segments["total"] < self.plain_below
        uncompressed = Recipe(Uncompressed(), momentum=self.recipe.momentum)
        parts = (self.recipe, ~plain), (uncompressed, plain)
        return [(recipe, chosen) for recipe, chosen in parts if chosen.any()]


UNCOMPRESSED = Policy(Recipe(Uncompressed()))


def default_codec(quantisations: int) -> Rotated:
    """The fewest bits that keep the loss on every job of docs/benchmarks/loss.md.

    The noise adds up each time that a value is quantised, and a further bit quarters it.
    """
    return Rotated(min(max(2 + quantisations, 3), 5))
