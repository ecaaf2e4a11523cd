"""`Group.mean`: an array or a model, checked and agreed on, through an engine."""

import functools
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import FLOAT64, FLOATS, REALS, Array, DType
from thinwire.arrays import interop
from thinwire.arrays.copying import flattened
from thinwire.codecs.api import described, for_one_call, seed_for
from thinwire.codecs.base import Codec
from thinwire.codecs.models.mean import checked_weight
from thinwire.codecs.models.model import is_model
from thinwire.codecs.models.outline import Outline
from thinwire.codecs.recipe import UNCOMPRESSED, Recipe
from thinwire.codecs.reuse import parsed
from thinwire.codecs.state import State, Step
from thinwire.codecs.stateful import Stateful, recipe_of
from thinwire.codecs.wrappers import CodecLike, LowRank
from thinwire.collectives import plain_mean
from thinwire.collectives.agreement import DIGEST_BYTES, FailTogether, Terms, frame_bytes, framed
from thinwire.collectives.engine import Engine
from thinwire.collectives.mean import Peers
from thinwire.collectives.mean_bundles import Bundles, Part
from thinwire.collectives.model_mean import ModelMean
from thinwire.collectives.shares import Lending
from thinwire.collectives.transport import Transport

# A seed, whether the rank prefers the backend for GPUs, and whether the quick way suits it: a plain
# mean, or the usual division of a compressed model. Then its weight. The rest of the frame has a
# model's digest, or the values of an array that fits.
_OFFER = struct.Struct("<Q??d")
_UNCOMPRESSED = UNCOMPRESSED.recipe.codec


class _Agreed(NamedTuple):
    transport: Transport
    seed: int
    is_quick: bool
    weights: Array | None
    rests: Sequence[bytes]  # of each rank's frame


class ArrayMean:
    """The payloads take the `preferred` transport if every rank prefers it."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._engines = transport, dict[Transport, Engine]()
        self._bundles, self._room = Bundles(), frame_bytes(transport) - DIGEST_BYTES - _OFFER.size

    def __call__(
        self,
        preferred: Transport,
        machines: Sequence[int],
        x: Any,
        spec: CodecLike | None,
        seed: int | None,
        key: object,
        weight: float | None,
    ) -> Any:
        if is_model(x):
            return self._of_model(machines, x, spec, seed, key, weight)
        transport = self._transport
        with FailTogether(transport):
            weight = None if weight is None else checked_weight(weight)
            array = interop.as_buffer(x)
            device, given, shape = device_of(array), interop.dtype_of(array), tuple(array.shape)
            dtype, codec, recipe = _uncompressed(given) if spec is None else _coding(given, spec)
            step = None
            if isinstance(codec, Stateful):
                codec.require_key(key)
                # Ranks that are threads may share one codec object.
                what = f"{described(dtype, shape)} on machines {machines}"
                step = codec.begin_step(f"{key} on rank {transport.rank}", what)
            proposed = seed_for(recipe.codec, seed)
            values = flattened(device.cast(array, dtype))
            is_copy = device.is_host and not (given == dtype and array.flags.c_contiguous)
            flat = values if is_copy else device.empty(len(values), dtype)
            if weight == 0:  # which would not cancel a NaN
                values = device.zeros(len(values), dtype)
        named = str(codec) if isinstance(codec, Stateful) else codec  # a cache holds no state
        terms = _terms(shape, given, named, None if seed is None else proposed, weight is not None)
        may_be_plain = recipe == UNCOMPRESSED.recipe and plain_mean.takes(values, transport.size)
        fits = may_be_plain and values.nbytes <= self._room
        is_plain = fits or (
            may_be_plain and plain_mean.suits(values, machines, transport.takes_short_messages)
        )
        with Lending(transport, values, flat):
            rest = values.tobytes() if fits else b""
            agreed = self._agree(terms, preferred, proposed, is_plain, weight, rest)
            if agreed.is_quick and fits:
                plain_mean.take_from(agreed.rests, flat, agreed.weights)
            elif agreed.is_quick and not agreed.transport.reaches_devices:
                plain_mean.take(agreed.transport, values, flat, agreed.weights)
            else:
                bundle = self._bundles.of_array(recipe, dtype, shape)
                self._exchange(agreed, machines, [(bundle, step or Step(State()), values, flat)])
        out = flat.reshape(shape)
        return out[()] if not shape and np.isscalar(x) else interop.like(out, x)

    def _of_model(
        self,
        machines: Sequence[int],
        tree: Any,
        spec: CodecLike | None,
        seed: int | None,
        key: object,
        weight: float | None,
    ) -> Any:
        transport = self._transport
        with FailTogether(transport):
            weight = None if weight is None else checked_weight(weight)
            codec = _UNCOMPRESSED if spec is None else LowRank.completing(parsed(spec))
            model = ModelMean(tree, codec, key, f" on rank {transport.rank} of {machines}", weight)
            proposed = seed_for(recipe_of(codec).codec, seed)
        settings = str(codec), None if seed is None else proposed, weight is not None
        terms = _model_terms(model.outline, *settings)
        flat = model.as_flat_floats()
        is_plain = plain_mean.takes(flat, transport.size)
        is_plain = is_plain and plain_mean.suits(flat, machines, transport.takes_short_messages)
        with Lending(transport, flat, flat):
            is_quick = model.is_usual if model.is_compressed else is_plain
            agreed = self._agree(terms, transport, proposed, is_quick, weight, model.digest)
            if model.is_compressed and not agreed.is_quick:
                model.agree_on_lossy_arrays(transport)
            weights = np.ones(transport.size) if agreed.weights is None else agreed.weights
            others = model.start_others(transport, weights) if len({*agreed.rests}) > 1 else None
            if is_plain and agreed.is_quick:
                plain_mean.take(transport, flat, flat, weights)
                model.restore_others()
            else:
                self._exchange(agreed, machines, model.parts(self._bundles))
        if others:
            others()
        return model.result()

    def _agree(
        self,
        terms: Terms,
        preferred: Transport,
        seed: int,
        is_quick: bool,
        weight: float | None,
        rest: bytes,
    ) -> _Agreed:
        transport, form = self._transport, _offer_with_rest(self._room)
        offer = form.pack(seed, preferred is not transport, is_quick, weight or 0, rest)
        offers = framed(form, frame_bytes(transport)).iter_unpack(terms.agree(transport, offer))
        seeds, prefer, are_quick, given, rests = zip(*offers, strict=True)
        if weight is not None and not max(given):
            raise ValueError("all ranks' weights are 0, so there is no mean")
        weights = None if weight is None else np.divide(given, max(given))
        chosen = preferred if all(prefer) else transport
        return _Agreed(chosen, seeds[0], all(are_quick), weights, rests)

    def _exchange(self, agreed: _Agreed, machines: Sequence[int], parts: Sequence[Part]) -> None:
        if (engine := self._engines.get(agreed.transport)) is None:
            engine = self._engines[agreed.transport] = Engine([Peers(agreed.transport, machines)])
            engine.lag = sys.maxsize  # nothing is computed between the parts, so all go together
        try:
            for bundle, step, values, out in parts:
                engine.begin(step, agreed.seed, agreed.weights)
                engine.start(bundle, values, out)
            engine.finish()
        except BaseException:
            engine.abandon()
            for _, step, *_ in parts:
                step.state.note(False)
            raise
        finally:
            for _, step, *_ in parts:
                step.state.finish_step()


def _coding(given: DType, spec: CodecLike) -> tuple[DType, Codec | Stateful, Recipe]:
    """The dtype of the mean of such values, and the codec and recipe for it."""
    interop.check_dtype(given, REALS, "the dtype of x")
    codec = for_one_call(spec, dtype := given if given in FLOATS else FLOAT64)
    return dtype, codec, recipe_of(LowRank.completing(codec))


@functools.cache
def _uncompressed(given: DType) -> tuple[DType, Codec | Stateful, Recipe]:
    return _coding(given, _UNCOMPRESSED)


@functools.cache
def _offer_with_rest(room: int) -> struct.Struct:
    """Packing pads the rest to `room` bytes, or cuts it."""
    return struct.Struct(f"{_OFFER.format}{room}s")


@functools.lru_cache(maxsize=256)
def _terms(
    shape: tuple[int, ...], dtype: DType, codec: Codec | str, seed: int | None, weighs: bool
) -> Terms:
    settings = {"codec": codec, "seed": seed, "giving a weight": weighs}
    return Terms({"call": "mean", "shape": shape, "dtype": dtype, **settings})


@functools.lru_cache(maxsize=8)
def _model_terms(outline: Outline, codec: str, seed: int | None, weighs: bool) -> Terms:
    arrays = [outline.descriptions[array] for array in outline.array_of]
    settings = {"codec": codec, "seed": seed, "giving a weight": weighs}
    return Terms({"call": "mean of a model", "arrays": arrays, "names": outline.paths, **settings})
