"""What a codec is."""

import dataclasses
import functools
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Self

from thinwire._kernels.device import Flags
from thinwire._kernels.dtypes import FLOATS, Array, Buffer, DType
from thinwire._kernels.layout import Blend, Layout
from thinwire.codecs.settings import whole_setting

REGISTRY: dict[str, type["Codec"]] = {}

# Apart from the generators that users seed. Asking the system each time would take a microsecond.
_fresh_seeds = random.Random()
os.register_at_fork(after_in_child=_fresh_seeds.seed)


def spelled(named: Any) -> str:
    """A dataclass's `name` and settings, without those that are unset or are optional and usual."""
    settings = ",".join(
        f"{field.name}={value}".lower()
        for field in dataclasses.fields(named)
        if field.compare and (value := getattr(named, field.name)) is not None
        if value != field.default or not field.kw_only
    )
    return f"{named.name}:{settings}" if settings else named.name


@dataclasses.dataclass(frozen=True)
class Codec(ABC):
    """A stateless way to store values in fewer bytes.

    A subclass is a frozen dataclass whose fields are its settings. It works on a flat buffer cut
    into segments, encodes each on its own, and knows their sizes beforehand. Its bytes depend on
    nothing but a segment's values, `tensor`, `position`, `total` and `row`, and the seed.

    Users pass codecs to `encode`, `Group.mean` and `register`; the methods here are for those.
    """

    name: ClassVar[str]
    dtypes: ClassVar[tuple[DType, ...]] = FLOATS
    # The bytes depend on the seed.
    is_random: ClassVar[bool] = False
    # All senders of a mean use one seed, and with the second its reply does too.
    shares_seed: ClassVar[bool] = False
    reply_shares_seed: ClassVar[bool] = False
    # In a model, smaller tensors travel uncompressed: they have few bytes and much influence.
    plain_below: ClassVar[int] = 1024
    # The mean is compressed again even where two ranks could just swap payloads.
    two_way: ClassVar[bool] = True
    # Zeros would not decode to zero, so a mean between ranks adds a mask of zero rows.
    needs_row_mask: ClassVar[bool] = False
    # Packets have that mask too.
    masks_packets: ClassVar[bool] = False
    # What does nothing for a packet but call kernels, and so can become a `Program`. A "step"
    # encodes with a blend, and subtracts what it sent.
    recordable: ClassVar[tuple[str, ...]] = ()

    # Starts the sequence of seeds used when a call gives none; not part of the format.
    seed: int | None = dataclasses.field(default=None, kw_only=True, repr=False, compare=False)

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            REGISTRY[cls.name] = cls

    def __post_init__(self) -> None:
        if self.seed is not None:
            self.settle(seed=whole_setting("seed", self.seed, 0, 2**64 - 1))

    def settle(self, **settings: object) -> None:
        """Replace settings by their checked values, from `__post_init__`."""
        vars(self).update(settings)

    def __str__(self) -> str:
        """The one spelling of this codec that packets store and `tw.codec` reads."""
        return spelled(self)

    @functools.cached_property
    def _draws(self) -> Iterator[int]:
        return iter(range(2**62))  # unlike itertools.count, it pickles in every Python

    def next_seed(self) -> int:
        """The seed for a call that gives none."""
        if self.seed is None:
            return _fresh_seeds.getrandbits(64)
        return (self.seed + (next(self._draws) << 32)) % 2**64

    def under_feedback(self) -> Self:
        """The variant to use with a residual: its error must be smaller than its input."""
        return self

    def for_reply(self) -> Self:
        """The variant for the mean of payloads on its way back, with the same sizes."""
        return self

    @abstractmethod
    def sizes(self, segments: Array, dtype: DType) -> Array:
        """The bytes that each segment takes."""

    @abstractmethod
    def encode(
        self,
        values: Buffer,
        layout: Layout,
        payload: Buffer,
        seed: int,
        blend: Blend | None = None,
        merged: Buffer | None = None,
    ) -> None:
        """Write every byte of every segment.

        With `blend`, encode the blended values. `merged` holds the payloads, if any, whose mean
        `values` is. Between ranks and with `blend`, a segment that is not finite must not decode
        as finite: loss scaling and state depend on that.
        """

    @abstractmethod
    def decode(
        self, payloads: Buffer, sources: Array, layout: Layout, out: Buffer, subtract: bool = False
    ) -> Flags:
        """Write the weighted mean of the rows of `payloads` to `out`, whatever bytes they hold.

        With `subtract`, `out` has the working dtype and loses what would have been written.
        Then, and between ranks, it says whether all that was stored is finite.
        """

    def reply(
        self,
        payloads: Buffer,
        sources: Array,
        layout: Layout,
        scratch: Buffer,
        payload: Buffer,
        seed: int,
    ) -> Flags:
        """Encode the weighted mean of `payloads` for its way back; say whether it is finite.

        The segments of `scratch`, which is like the `out` of `decode`, are left undefined.
        """
        finite = self.decode(payloads, sources, layout, scratch)
        self.for_reply().encode(scratch, layout, payload, seed, merged=payloads)
        return finite

    def telltales(self, segments: Array, dtype: DType) -> tuple[Array, Array, DType] | None:
        """Floats in each segment's bytes that are finite only if all its values were, if any are.

        They are given by their offsets in the payload, their bytes and their type.
        """
        return None

    def check(self, payload: Array, layout: Layout) -> None:  # noqa: B027 - most bytes are valid
        """Raise `DecodeError` for a payload of the right size that no encoder would write."""
