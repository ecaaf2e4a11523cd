"""The bundles of a group's means, kept so that an engine plans each only once."""

import functools
import math

import numpy as np

from thinwire._kernels.dtypes import Buffer, DType
from thinwire.codecs.models.outline import Outline
from thinwire.codecs.plan import Placed
from thinwire.codecs.recipe import Policy, Recipe
from thinwire.codecs.state import Step
from thinwire.collectives.bundles import Bundle, Whole

type Part = tuple[Bundle, Step, Buffer, Buffer]  # with its values, and where their mean goes


class Bundles:
    def __init__(self) -> None:
        self.of_array = functools.lru_cache(maxsize=256)(_of_array)
        self.of_arrays = functools.lru_cache(maxsize=32)(_of_arrays)


def _of_array(recipe: Recipe, dtype: DType, shape: tuple[int, ...]) -> Bundle:
    return Whole([Placed(0, 0, shape)], dtype, [math.prod(shape)], Policy(recipe))


def _of_arrays(
    outline: Outline, recipe: Recipe, dtype: DType, arrays: bytes, offsets: bytes
) -> Bundle:
    """Some of a model's arrays, in a buffer that has all of them at these `offsets`."""
    starts = (np.frombuffer(offsets, np.int64) // dtype.itemsize).tolist()
    numbers = enumerate(np.frombuffer(arrays, np.int64).tolist())
    placed = [Placed(i, starts[array], outline.forms[array].shape) for i, array in numbers]
    return Whole(placed, dtype, [math.prod(each.shape) for each in placed], Policy(recipe))
