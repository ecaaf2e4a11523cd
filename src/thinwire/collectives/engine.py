"""The engine: it averages sets of tensors, and owns their plans, buffers, seeds, state and counts.

    engine.begin()
    engine.start(bundle, values)  # for each buffer, in the same order on all ranks
    engine.finish()               # at any later time
    engine.settle()

Nothing runs in a callback or a background thread: messages must start in the same order on every
rank, and the order in which they complete is not the same.
"""

import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from thinwire._kernels.dtypes import Array, Buffer
from thinwire.codecs.base import Codec
from thinwire.codecs.plan import Action, Plan, Run
from thinwire.codecs.recipe import UNCOMPRESSED, Policy
from thinwire.codecs.state import DECAY, State, Step, read_saved
from thinwire.collectives.boxes import Ring
from thinwire.collectives.bundles import Bundle
from thinwire.collectives.holdings import Holdings, View
from thinwire.collectives.mean import Peers, Router
from thinwire.collectives.sparse_mean import sparse_mean
from thinwire.collectives.team import Traffic
from thinwire.collectives.transport import Alone, Metered

_SAME: Buffer = object()


class _Planned(NamedTuple):
    policy: Policy
    plan: Plan
    plain_bytes: int


@dataclass(slots=True)
class _Flight:
    run: Run
    stages: deque[list[Action]]  # that are still to come
    due: int = 0  # the values that must have been started before it is worth waiting for


class Engine:
    """`describe` gives bundles of all tensors, and their views. Only saved state needs it."""

    def __init__(
        self,
        groups: Sequence[Peers],
        policy: Policy = UNCOMPRESSED,
        describe: Callable[[], tuple[Sequence[Bundle], Sequence[View]]] = lambda: ((), ()),
    ) -> None:
        self.policy, self._describe, self._ends_early = policy, describe, False
        self.state, self.steps, self.traffic = State(), 0, Traffic()
        self.coding_seconds = self.waiting_seconds = 0.0
        # Values that take as long to compute as a message to arrive; the same on all ranks. Until
        # so many more have been started, waiting for a message would only hold up the next.
        self.lag = self._started = 0
        self._first_seed = (policy.recipe.codec.seed or 0) << 32
        self._flights: list[_Flight] = []
        self._left_behind: list[_Flight] = []
        self._join(groups)
        self.begin()

    def _join(self, groups: Sequence[Peers]) -> None:
        self.groups, self._ring = groups, Ring()
        self._routers = [Router(each, self._ring, self.traffic) for each in groups]
        self._plans: weakref.WeakKeyDictionary[Bundle, _Planned] = weakref.WeakKeyDictionary()
        self._first_plan: Plan | None = None  # of the latest step
        self._repeats = False  # whether that step had the plans of the one before

    def regroup(self, groups: Sequence[Peers], ends_early: bool = False) -> None:
        """Go on among other ranks. What is in flight is dropped, and residuals keep their worth.

        With `ends_early`, a run ends while later ones start. That frees its buffer, and on a GPU
        hides its decoding; on the host it makes the caller wait for the link.
        """
        self.abandon()
        if entries := read_saved(self.state_dict()["carried"]):
            self.state = self._holdings(groups).take_over(entries)
        self._left_behind += self._flights  # the old backend may yet write to their buffers
        self._flights, self._ends_early = [], ends_early
        self._join(groups)

    def begin(
        self, step: Step | None = None, seed: int | None = None, weights: Array | None = None
    ) -> None:
        """Begin a step. A `seed`, on which all ranks have agreed, replaces the count of steps.

        `weights` are each rank's in the mean, and the same on all.
        """
        self._weights = weights
        self.seed = (self._first_seed + self.steps) % 2**64 if seed is None else seed
        self._step, self._checks_seed, self._is_first = step or Step(self.state), seed is None, True

    def start(
        self, bundle: Bundle, values: Buffer, out: Buffer = _SAME, then: Action | None = None
    ) -> None:
        """Start averaging `values`, by default in place. `then` is called when `out` is ready."""
        _, plan, plain_bytes = self._planned(bundle)
        self.traffic.plain += plain_bytes
        out, is_first, self._is_first = values if out is _SAME else out, self._is_first, False
        if is_first:
            self._repeats, self._first_plan = plan is self._first_plan, plan
        run = Run(values, out, self.seed, self._step, is_first and self._checks_seed, self._weights)
        flight = _Flight(run, deque(plan.stages))
        self._started += len(values)
        if then:
            flight.stages[-1] = [*flight.stages[-1], then]
        self._advance(flight)
        self.advance()
        self._flights.append(flight)

    def _planned(self, bundle: Bundle) -> _Planned:
        known, policy = self._plans.get(bundle), bundle.policy or self.policy
        if known is None or known.policy is not policy:
            # Plans make collective calls of their own, so one rank must not renew its plan alone.
            if known and known.policy.codecs_of(bundle.tensors) == policy.codecs_of(bundle.tensors):
                known = known._replace(policy=policy)
            else:
                plan, self._repeats = bundle.plan(self._routers, policy), False
                known = _Planned(policy, plan, bundle.plain_bytes(self._routers))
            self._plans[bundle] = known
        return known

    def advance(self) -> None:
        """Take what is in flight one stage further, so that the link stays busy."""
        for flight in self._flights:
            if len(flight.stages) > (not self._ends_early) and flight.due <= self._started:
                self._advance(flight)

    def _advance(self, flight: _Flight) -> None:
        run, began = flight.run, time.perf_counter()
        for action in flight.stages.popleft():
            action(run)
        self.coding_seconds += time.perf_counter() - began - run.waiting_seconds
        self.waiting_seconds += run.waiting_seconds
        run.waiting_seconds, flight.due = 0.0, self._started + self.lag * run.is_far
        if not flight.stages:
            run.values = run.out = None

    def wait(self) -> None:
        """Complete all runs, starting every message before decoding what has already arrived."""
        flights, self._flights = self._flights, []
        while unsent := [each for each in flights if len(each.stages) > 1]:
            for flight in unsent:
                self._advance(flight)
        for flight in flights:
            if flight.stages:
                self._advance(flight)

    def finish(self) -> None:
        """Wait, and count the step. Its buffers are freed, unless it repeats the one before."""
        self.wait()
        self.steps += 1
        if not self._repeats:
            self._ring.clear()

    def settle(self) -> None:
        """Keep the state that the step prepared, unless it was noted as not finite."""
        self._step.state.finish_step()

    def abandon(self) -> None:
        """Forget the step without waiting. Its messages are waited for with the next step's."""
        for flight in self._flights:
            flight.stages.clear()
            flight.stages.append([_drain])
        self._step.state.note(False)
        self.settle()

    def sparse_mean(self, coords: Array, values: Array, codec: Codec | None) -> tuple[Array, Array]:
        """At once, and in the first group, since the sizes take a round trip to learn."""
        metered, began = Metered(self.groups[0].transport), time.perf_counter()
        coords, values = sparse_mean(metered, coords, values, codec, self.seed)
        if self.policy.recipe.transforms:
            self.state.note(bool(np.isfinite(values).all()))
        self.traffic.sent += metered.bytes_sent
        self.traffic.plain += metered.bytes_sent
        self.coding_seconds += time.perf_counter() - began
        return coords, values

    def _holdings(self, groups: Sequence[Peers]) -> Holdings:
        """From plans over a transport that reaches nobody, so that a rank can do this alone."""
        if not self.policy.recipe.transforms:
            return Holdings({}, ())
        alone = [each._replace(transport=Alone(each.transport)) for each in groups]
        routers, (bundles, views) = [Router(p, Ring(), Traffic()) for p in alone], self._describe()
        plans = [bundle.plan(routers, self.policy) for bundle in bundles]
        return Holdings({slot: share for p in plans for slot, share in p.slots.items()}, views)

    def placement(self) -> dict[str, Any]:
        """This rank among those of all groups, the first group's being neighbours."""
        rank, size, machines = 0, 1, [list(each.machines) for each in self.groups]
        for transport, *_ in self.groups:
            rank, size = rank + size * transport.rank, size * transport.size
        return {
            "world size": size,
            "rank": rank,
            "machines": machines if machines[1:] else machines[0],
        }

    def state_dict(self) -> dict[str, Any]:
        """The settled state, as plain containers and NumPy arrays."""
        if carried := self.state.save():
            self._holdings(self.groups).tag(carried)
        progress = {"steps": self.steps, "has carried": bool(carried), "carried": carried}
        return self.placement() | progress

    def read_states(self, states: Sequence[Mapping[str, Any]], strict: bool) -> tuple[int, State]:
        """What to `resume` from, given one rank's `state_dict` or all. Nothing changes yet."""
        here, first = self.placement(), states[0]
        if any(type(each["steps"]) is not int or each["steps"] < 0 for each in states):
            raise ValueError(f"the hook's state has {first['steps']!r} steps")
        places = [[each[key] for key in ("steps", "world size", "rank")] for each in states]
        expected = [[first["steps"], len(states), rank] for rank in range(len(states))]
        if not (are_all := repr(places) == repr(expected)) and states[1:]:
            raise ValueError("a list of states must have every rank's, in order and of one step")
        own = states[min(here["rank"], len(states) - 1)]
        # A loader that fills in a new hook's state finds no keys for residuals there.
        if strict and own.get("has carried") is True and not own["carried"] and not self.steps:
            raise ValueError(
                "the state has lost its residuals and momentum, as happens in "
                "torch.distributed.checkpoint; save each rank's with torch.save"
            )
        entries, holdings = read_saved(own["carried"]), self._holdings(self.groups)
        misfit = next((key for key in here if repr(own[key]) != repr(here[key])), None)
        try:
            # A single rank sends nothing, and so cannot take over residuals.
            if are_all and here["world size"] > 1:
                everyones = [entry for each in states for entry in read_saved(each["carried"])]
                return own["steps"], holdings.take_over(everyones, of_all_ranks=True)
            if misfit and own["carried"]:
                raise ValueError(
                    f"the state was saved with {misfit} {own[misfit]}, but this hook has {misfit} "
                    f"{here[misfit]}; each rank must load its own state or a list of all ranks', "
                    "or pass strict=False to restart residuals from zero"
                )
            holdings.check_own(entries)
            return own["steps"], holdings.take_over(entries)
        except ValueError:
            if strict:
                raise
        return own["steps"], holdings.take_over(
            [
                each._replace(share=each.view and holdings.slots[each.slot])
                for each in entries
                if each.role == DECAY and each.slot in holdings.slots
            ]
        )

    def resume(self, steps: int, state: State) -> None:
        self.steps, self.state = steps, state


def _drain(run: Run) -> None:
    for sender in list(run.messages):
        run.wait(sender)
