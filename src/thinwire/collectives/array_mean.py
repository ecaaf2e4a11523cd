"""`Group.mean`: one array, checked and agreed on, through a mean plan."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import FLOAT64, FLOATS, REALS, DType
from thinwire.arrays import interop
from thinwire.arrays.copying import flattened
from thinwire.codecs.api import for_one_call, seed_for
from thinwire.codecs.base import Codec
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.parse import CodecLike
from thinwire.codecs.policy import Policy
from thinwire.codecs.recipe import Recipe, Step
from thinwire.codecs.state import State
from thinwire.codecs.stateful import recipe_of
from thinwire.collectives.agreement import DIGEST_BYTES, FailTogether, Terms, frame_bytes
from thinwire.collectives.boxes import Ring
from thinwire.collectives.exchange import Round
from thinwire.collectives.low_rank import LowRankPlan, plan_mean
from thinwire.collectives.mean import MeanPlan
from thinwire.collectives.shards import Placed
from thinwire.collectives.transport import Transport

_OFFER = struct.Struct("<Q?")  # a seed, and whether the rank prefers the backend for GPUs


class ArrayMean:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._plan = functools.lru_cache(maxsize=256)(_plan)

    def __call__(
        self,
        preferred: Transport,
        machines: Sequence[int],
        x: Any,
        spec: CodecLike | None,
        seed: int | None,
        key: object,
    ) -> Any:
        """The payloads take the `preferred` transport if every rank prefers it."""
        transport = self._transport
        with FailTogether(transport):
            array = interop.as_buffer(x)
            device, given, shape = device_of(array), interop.dtype_of(array), tuple(array.shape)
            interop.check_dtype(given, REALS, "the dtype of x")
            dtype = given if given in FLOATS else FLOAT64
            codec = Uncompressed() if spec is None else for_one_call(spec, dtype)
            recipe, step = recipe_of(codec), Step(State())
            if not isinstance(codec, Codec):
                codec.require_key(key)
                # Ranks that are threads may share one codec object.
                what = f"{dtype} of shape {shape} on machines {machines}"
                step = codec.begin_step(f"{key} on rank {transport.rank}", what)
            proposed = seed_for(recipe.codec, seed)
            values, out = flattened(device.cast(array, dtype)), device.empty(shape, dtype)
        named = codec if isinstance(codec, Codec) else str(codec)  # a cache must not hold state
        terms = _terms(shape, given, named, None if seed is None else proposed)
        frames = terms.agree(transport, _OFFER.pack(proposed, preferred is not transport))
        rank_0s_seed, _ = _OFFER.unpack_from(frames, DIGEST_BYTES)
        if all(frames[DIGEST_BYTES + _OFFER.size - 1 :: frame_bytes(transport)]):
            transport = preferred
        this = Round(values, out.ravel(), rank_0s_seed, step, Ring())
        for wait in self._plan(transport, machines, recipe, dtype, shape).run(this):
            wait()
        step.state.finish_step()
        return out[()] if np.isscalar(x) else interop.like(out, x)


@functools.lru_cache(maxsize=256)
def _terms(shape: tuple[int, ...], dtype: DType, codec: Codec | str, seed: int | None) -> Terms:
    return Terms({"call": "mean", "shape": shape, "dtype": dtype, "codec": codec, "seed": seed})


def _plan(
    transport: Transport,
    machines: Sequence[int],
    recipe: Recipe,
    dtype: DType,
    shape: tuple[int, ...],
) -> MeanPlan | LowRankPlan:
    placed = [Placed(0, 0, shape)]
    return plan_mean(transport, machines, Policy(recipe), dtype, placed, [int(np.prod(shape))])
