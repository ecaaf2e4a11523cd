"""Which recipe each tensor of a model gets."""

from collections.abc import Iterable
from typing import NamedTuple

from thinwire._kernels.dtypes import Array
from thinwire.codecs.base import Codec
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.recipe import Recipe
from thinwire.codecs.rotated import Masked

# Smaller tensors, mostly biases and norms, travel uncompressed: few bytes, much influence.
SMALL = 1024
# Beside low-rank factors they would be most of the bytes, so there the limit is half a tile.
TINY = 128


class Policy(NamedTuple):
    """Tensors get `recipe`, except that those under `plain_below` values travel as they are."""

    recipe: Recipe
    plain_below: int = 0
    codecs: tuple[Codec, ...] = ()  # in place of the recipe's, for the first tensors

    def codecs_of(self, tensors: Iterable[int]) -> list[Codec]:
        """What these tensors get unless they are small."""
        return [self.codecs[i] if i < len(self.codecs) else self.recipe.codec for i in tensors]

    def divide(self, segments: Array) -> list[tuple[Recipe, Array]]:
        """Each recipe that is in use, with a mask of its segments."""
        plain, codecs = segments["total"] < self.plain_below, self.codecs_of(segments["tensor"])
        parts = [
            (self.recipe._replace(codec=codec), ~plain & [each == codec for each in codecs])
            for codec in dict.fromkeys(codecs)
        ]
        parts.append((Recipe(Uncompressed(), momentum=self.recipe.momentum), plain))
        return [(recipe, chosen) for recipe, chosen in parts if chosen.any()]


UNCOMPRESSED = Policy(Recipe(Uncompressed()))


def cheapest_codec(quantisations: int) -> Masked:
    """The least that the default gives a tensor. Noise adds up each time that it is quantised."""
    return Masked(3 if quantisations < 2 else 4)
