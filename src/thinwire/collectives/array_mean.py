"""`Group.mean`: one array, checked and agreed on, through an engine."""

import functools
import math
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
from thinwire.codecs.plan import Placed
from thinwire.codecs.recipe import UNCOMPRESSED, Policy, Recipe
from thinwire.codecs.state import State, Step
from thinwire.codecs.stateful import recipe_of
from thinwire.codecs.wrappers import CodecLike, LowRank
from thinwire.collectives import plain_mean
from thinwire.collectives.agreement import DIGEST_BYTES, FailTogether, Terms, frame_bytes
from thinwire.collectives.bundles import Bundle, Whole
from thinwire.collectives.engine import Engine
from thinwire.collectives.mean import Peers
from thinwire.collectives.transport import Transport

# A seed, whether the rank prefers the backend for GPUs, and whether a plain mean suits it.
_OFFER = struct.Struct("<Q??")


class ArrayMean:
    def __init__(self, transport: Transport) -> None:
        self._transport, self._engines = transport, dict[Transport, Engine]()
        self._bundle = functools.lru_cache(maxsize=256)(_bundle)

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
            recipe, step = recipe_of(LowRank.completing(codec)), Step(State())
            if not isinstance(codec, Codec):
                codec.require_key(key)
                # Ranks that are threads may share one codec object.
                what = f"{dtype} of shape {shape} on machines {machines}"
                step = codec.begin_step(f"{key} on rank {transport.rank}", what)
            proposed = seed_for(recipe.codec, seed)
            values, out = flattened(device.cast(array, dtype)), device.empty(shape, dtype)
        named = codec if isinstance(codec, Codec) else str(codec)  # a cache must not hold state
        terms = _terms(shape, given, named, None if seed is None else proposed)
        is_plain = recipe == UNCOMPRESSED.recipe and plain_mean.suits(values, machines)
        frames = terms.agree(transport, _OFFER.pack(proposed, preferred is not transport, is_plain))
        rank_0s_seed, *_ = _OFFER.unpack_from(frames, DIGEST_BYTES)
        flags, frame = DIGEST_BYTES + _OFFER.size - 2, frame_bytes(transport)
        transport = preferred if all(frames[flags::frame]) else transport
        is_plain = all(frames[flags + 1 :: frame]) and not transport.reaches_devices
        if (engine := self._engines.get(transport)) is None:
            engine = self._engines[transport] = Engine([Peers(transport, machines)])
        engine.begin(step, rank_0s_seed)
        try:
            engine.start(self._bundle(recipe, dtype, shape, is_plain), values, out.ravel())
            engine.finish()
        except BaseException:
            engine.abandon()
            raise
        engine.settle()
        return out[()] if np.isscalar(x) else interop.like(out, x)


@functools.lru_cache(maxsize=256)
def _terms(shape: tuple[int, ...], dtype: DType, codec: Codec | str, seed: int | None) -> Terms:
    return Terms({"call": "mean", "shape": shape, "dtype": dtype, "codec": codec, "seed": seed})


def _bundle(recipe: Recipe, dtype: DType, shape: tuple[int, ...], is_plain: bool) -> Bundle:
    if is_plain:
        return plain_mean.PlainMean(math.prod(shape), dtype.itemsize)
    return Whole([Placed(0, 0, shape)], dtype, [math.prod(shape)], Policy(recipe))
