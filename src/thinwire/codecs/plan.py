"""A plan: the list of stages that averages one buffer between ranks.

A stage waits for the messages of the one before, computes, and starts its own. Nothing else ever
waits, so whoever runs the stages decides what overlaps. All ranks have equally many stages.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from thinwire._kernels.dtypes import Array, Buffer
from thinwire.codecs.state import Slot, Step


class Placed(NamedTuple):
    """A tensor in a flat buffer."""

    tensor: int  # its index in the model
    start: int
    shape: tuple[int, ...]  # in memory order


@dataclass(slots=True)
class Run:
    """One pass through a plan, from `values` to `out`. Both are flat, and may be the same."""

    values: Buffer
    out: Buffer
    seed: int
    step: Step
    checks_seed: bool = False  # between GPUs, where it costs a launch, once in a step is enough
    weights: Array | None = None  # of each rank in the mean, unless they are equal
    held: dict[object, Any] = field(default_factory=dict)  # what stages leave for later ones
    messages: dict[object, Callable[[], None]] = field(default_factory=dict)  # waits, by sender
    waiting_seconds: float = 0.0
    is_far: bool = False  # whether its latest messages cross a slow link

    def wait(self, sender: object) -> None:
        """Wait for the messages that `sender` has started."""
        began = time.perf_counter()
        self.messages.pop(sender)()
        self.waiting_seconds += time.perf_counter() - began


type Action = Callable[[Run], None]


@dataclass
class Plan:
    """Each stage is a list of actions."""

    stages: list[list[Action]]
    # The state that this rank keeps, each with the weight that it has in the ranks' mean.
    slots: dict[Slot, float] = field(default_factory=dict)

    def then(self, following: "Plan | Action") -> "Plan":
        """No message lies between the end of one plan and the start of the next."""
        other = following if isinstance(following, Plan) else Plan([[following]])
        joint = self.stages[-1] + other.stages[0]
        return Plan([*self.stages[:-1], joint, *other.stages[1:]], self.slots | other.slots)

    @classmethod
    def side_by_side(cls, plans: Sequence["Plan"]) -> Self:
        """Equally long plans over separate values. One's messages travel while the next codes."""
        by_stage = zip(*(plan.stages for plan in plans), strict=True)
        stages = [[action for part in parts for action in part] for parts in by_stage]
        return cls(stages, {slot: share for plan in plans for slot, share in plan.slots.items()})
