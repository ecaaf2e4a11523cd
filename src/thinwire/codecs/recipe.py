"""What is done to each tensor: a codec, and the transforms with state that stand around it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from thinwire._kernels.device import Device
from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BOOL, Array, Buffer, DType
from thinwire._kernels.layout import Blend, Layout, one_source
from thinwire.codecs.base import Codec
from thinwire.codecs.cast import Uncompressed
from thinwire.codecs.plan import Placed, Plan
from thinwire.codecs.state import Slot, State, Step, Store


@dataclass(slots=True)
class Outgoing:
    """Values on their way to a codec. A `blend` may leave its result's buffer to the next user."""

    values: Buffer
    layout: Layout
    idle: Buffer  # for each segment, whether it sits this step out
    blend: Blend | None = None


@dataclass(frozen=True)
class Transform:
    """One stateful part of a recipe. It overrides the methods for the moments at which it acts."""

    role: ClassVar[str | None] = None  # of the state that it keeps beside each value sent
    needs_compression: ClassVar[bool] = False  # so tensors that travel as they are skip it
    needs_scratch: ClassVar[bool] = False  # for its blend's result, if no other comes after it

    def before_encoding(self, outgoing: Outgoing, store: Store, step: Step) -> None:
        """Change what is sent, and prepare the `store`'s next values."""

    def after_encoding(
        self, subtract_sent: Callable[[Buffer], None], store: Store, step: Step
    ) -> None:
        """`subtract_sent` takes what the receivers will decode from a state buffer."""

    def for_reply(self) -> "Transform | None":
        """What acts on a mean on its way back from its owner."""
        return None

    def plan(self, request: "Request", plan_rest: "Planner") -> Plan:
        """The plan for `request`, made of those that the rest of the recipe gives."""
        return plan_rest(request)


class Recipe(NamedTuple):
    """The transforms act in their order."""

    codec: Codec
    transforms: tuple[Transform, ...] = ()

    def uncompressed(self) -> "Recipe":
        kept = tuple(each for each in self.transforms if not each.needs_compression)
        return Recipe(Uncompressed(), kept)

    def for_reply(self) -> "Recipe":
        kept = tuple(filter(None, (each.for_reply() for each in self.transforms)))
        return Recipe(self.codec.for_reply(), kept)

    def slots(self, layout: Layout) -> list[Slot]:
        roles = [each.role for each in self.transforms if each.role]
        return [(role, piece) for role in roles for piece in layout.pieces]

    def stores(self, state: State, layout: Layout, device: Device) -> list[tuple[Transform, Store]]:
        return [(t, state.store(t.role, layout, device)) for t in self.transforms if t.role]

    def plan(self, request: "Request", exchange: "Planner") -> Plan:
        """The plan of `exchange`, as each transform changes it."""
        for transform in self.transforms:
            exchange = functools.partial(transform.plan, plan_rest=exchange)
        return exchange(request)

    def encode(
        self,
        values: Buffer,
        layout: Layout,
        payload: Buffer,
        seed: int,
        step: Step,
        merged: Buffer | None = None,
        source: Array | None = None,
    ) -> None:
        """As the codec's `encode`, and prepare the next state. A `source` holds the seed."""
        if not self.transforms:
            self.codec.encode(values, layout, payload, seed, merged=merged)
            return
        device = device_of(values)
        # DDP drops the mean of a parameter that no rank used, and with it whatever was sent.
        if layout.between_ranks:
            idle = device.idle_segments(values, layout)
        else:
            idle = device.zeros(len(layout.segments), BOOL)
        outgoing = Outgoing(values, layout, idle)
        stores = self.stores(step.state, layout, device)
        for transform, store in stores:
            transform.before_encoding(outgoing, store, step)
        if (blend := outgoing.blend) and blend.result is None:
            blend = blend._replace(result=store.scratch)
        self.codec.encode(outgoing.values, outgoing.layout, payload, seed, blend, merged)

        def subtract_sent(kept: Buffer) -> None:
            sent = payload[None], one_source(seed) if source is None else source
            step.state.note(self.codec.decode(*sent, layout.packed, kept, subtract=True))

        for transform, store in stores:
            transform.after_encoding(subtract_sent, store, step)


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
        parts.append((self.recipe.uncompressed(), plain))
        return [(recipe, chosen) for recipe, chosen in parts if chosen.any()]


UNCOMPRESSED = Policy(Recipe(Uncompressed()))


class Request(NamedTuple):
    """Asks for the plan that averages the tensors of one buffer."""

    policy: Policy
    dtype: DType
    placed: Sequence[Placed]
    sizes: Sequence[int]  # of all tensors, in this buffer or not, which decide the values' owners
    ranks: int
    portions: Sequence[Array] | None = None  # each rank's segments, if it needs only their mean


type Planner = Callable[[Request], Plan]
