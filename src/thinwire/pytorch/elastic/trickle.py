"""Trickle among workers that come and go. Only a worker's first rank holds the shared point."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from thinwire._kernels.dtypes import Buffer
from thinwire.arrays import interop
from thinwire.arrays.uncompiled import uncompiled
from thinwire.codecs.trickle import Trickle
from thinwire.collectives.elastic.history import Mark
from thinwire.collectives.elastic.replica import ElasticReplica
from thinwire.pytorch.elastic.belongings import digest_of, packed, unpacked
from thinwire.pytorch.elastic.hook import ElasticHook, Options, Part, part_for
from thinwire.pytorch.trickle.flat_tensors import FlatTensors
from thinwire.pytorch.trickle.guard import Guard
from thinwire.pytorch.trickle.hook import pace_stats


class ElasticTrickle(ElasticHook):
    """A step is one of the optimizer. Messages land at its end, and leave before the next."""

    _replays = True

    def __init__(self, model: nn.Module, codec: Trickle, options: Options) -> None:
        super().__init__(model, codec, options)
        self._trickle, self._weights = codec, FlatTensors(self._parameters.copy)
        remedy = "load them before the first step"
        self._guard = Guard(self._module, self._weights, self._frozen, self._is_member, remedy)
        self._has_stepped = self._has_synced = self._has_moved = False
        self._resting_since: int | None = None  # the count of syncs, while it is in one
        self._has_seen_forward = self._is_fresh = True
        self._is_last_step = False  # before an exchange
        self._due_since: float | None = None
        self._saved_digests: str | None = None  # of the weights that a loaded state belongs to
        self._first_buffers: list[str] = []
        if self._home.is_first:
            with self._weights.opened() as weights:
                self._replica = ElasticReplica(codec, self._rounds, weights)
        self._attach()

    def _is_member(self) -> bool:
        return self._has_begun

    def _on_step(self, optimizer: Any) -> None:
        if optimizer is self._optimizers.each[0] and not self._is_closed:
            if not (self._has_seen_forward and self._has_begun):
                raise RuntimeError(
                    "the optimizer stepped without a forward pass of the model that was "
                    "registered; call that model itself, and not only its parts or methods"
                )
            self._has_stepped, self._has_seen_forward = True, False
            self._count_step()
            if self._is_last_step and self._lead(self._land_early):
                self._home.share_tensors(self._parameters)

    def _land_early(self) -> bool:
        """On the first rank, before the script clamps or masks the weights. Say if they moved."""
        self._guard.check()
        with self._rounds.changed:
            is_ready = self._rounds.may_speak and self._has_news
        if is_ready and not self._replica.shows_point:
            with self._weights.opened() as weights:
                self._replica.land_early(weights)
        return is_ready

    @property
    def _has_news(self) -> bool:
        return self._history.landed != self._history.head

    def _join_job(self) -> None:
        self._move(rests=False)

    def _before_step(self) -> None:
        self._has_seen_forward = True
        if self._has_stepped or self._has_synced or not self._has_begun:
            self._move(rests=False)

    @uncompiled
    def sync(self) -> None:
        """Wait until all workers have called it or left. They then hold the same weights."""
        self._move(rests=True)
        self._home.share_tensors(self._buffers())

    def _move(self, rests: bool) -> None:
        self._guard.check()
        has_moved, self._is_last_step = self._lead(lambda: self._turn(rests))
        if has_moved:
            self._home.share_tensors(self._parameters)
        self._has_stepped, self._has_synced = False, rests

    @contextlib.contextmanager
    def _moving(self) -> Iterator[list[Buffer]]:
        self._has_moved = True
        with self._weights.opened() as weights:
            yield weights

    def _before_joining(self) -> None:
        """Weights that do not belong to the loaded point would count as an enormous lead."""
        self._belongings.check_has_scheduler()  # workers' rates are never compared
        self._first_buffers = [*map(digest_of, self._buffers())]
        with self._moving() as weights:
            if self._saved_digests is None:
                self._replica.point.move_to(weights)
            elif self._saved_digests != self._guard.digests().hex():
                self._replica.drop_lead(weights)

    def _turn(self, rests: bool) -> tuple[bool, bool]:
        """On the first rank. Say if the weights have changed, and if the next step may land."""
        replica, rounds, self._has_moved = self._replica, self._rounds, self._is_fresh
        if replica.shows_point:
            with self._moving() as weights:
                replica.take_back(weights)
        is_due = self._has_stepped and replica.count_step()
        is_behind = self._is_fresh or not rounds.is_active
        if rests or (is_behind and self._catch_up()):
            self._rest()
            if not rests:
                with self._moving() as weights:
                    replica.take_back(weights)
        elif is_due:
            self._exchange_when_ready()
        self._serve()
        return self._has_moved, replica.is_last_step and self._trickle.overlap

    def _exchange(self, sends: bool = True, attached: bytes | None = None) -> None:
        with self._moving() as weights:
            self._replica.exchange(weights, sends, attached)

    def _exchange_when_ready(self) -> None:
        """While a round is late or the workers change, steps go on until patience runs out."""
        rounds, began = self._rounds, time.monotonic()
        self._due_since = self._due_since or began

        def is_ready() -> bool:
            return rounds.may_speak or not rounds.is_active

        is_urgent = began - self._due_since > rounds.terms.patience or not self._trickle.overlap
        if is_urgent:
            self._wait(is_ready)
        self._replica.waiting_seconds += time.monotonic() - began
        with rounds.changed:
            if not rounds.may_speak or (self._has_news and not is_urgent):
                return
        self._exchange()
        self._due_since = None
        if not self._trickle.overlap:
            self._wait(is_ready)
            self._exchange(sends=False)

    def _rest(self) -> None:
        replica, rounds, buffers = self._replica, self._rounds, self._buffers()
        self._resting_since = before = replica.syncs
        with self._weights.opened() as weights:
            replica.prepare_rest(weights)
        changed = enumerate(zip(buffers, self._first_buffers, strict=True))
        attached = packed({i: each for i, (each, first) in changed if digest_of(each) != first})
        try:
            while replica.syncs == before:
                if self._is_fresh or not rounds.is_active:
                    self._catch_up()
                    continue
                self._exchange(attached=attached)
                self._wait(
                    lambda: (
                        replica.syncs != before
                        or rounds.may_speak
                        or self._has_news
                        or not rounds.is_active
                    )
                )
        finally:
            self._resting_since = self._due_since = None
        # A worker that was away meanwhile has got the buffers with the state.
        if replica.attached is not None:
            for index, each in unpacked(replica.attached).items():
                buffers[index].data.copy_(each)
        with self._moving() as weights:
            replica.show_point(weights, replica.bounds)

    def _catch_up(self) -> bool:
        """Get the job's state, unless this worker's is it. Say whether the others are in `sync`.

        The others go on meanwhile. So the last request is only for how far they have come.
        """
        rounds, history, replica = self._rounds, self._history, self._replica
        has_state = others_rest = False
        while True:
            self._wait(lambda: rounds.running, serves=False)
            with rounds.changed:
                is_donor = rounds.is_active and rounds.running and not self._donor()
            if is_donor:
                others_rest = False
                break
            self._exchange(sends=False)
            is_last = has_state and history.is_whole
            if not (answer := self._fetch([] if is_last else [*self._parts()])):
                continue
            if not is_last:
                if has_state := self._accept(answer):
                    self._load_own(answer)
                continue
            with rounds.changed:
                if not (rounds.running and history.is_whole):
                    continue
                rounds.is_active = True
            # It may just have passed. If all came to rest without it, it has missed a `sync`.
            self._wait(lambda: rounds.may_speak or not rounds.is_active, serves=False)
            self._exchange(sends=False)
            if answer["progress"]["steps"] > self.steps:
                self._load_progress(answer["progress"])
            others_rest, self._was_handed = answer["rests"], True
            if rounds.is_active and replica.syncs <= answer["syncs"]:
                break
        self._is_fresh, self._due_since = False, None
        return others_rest

    def _load_own(self, answer: Mapping[str, Any]) -> None:
        """With a whole new point, this worker's lead and its optimizer's memory are outdated."""
        if "shared" in answer:
            self._replica.load_shared_state(answer["shared"])
            self._belongings.load_memory(answer["memory"])
            self._load_progress(answer["progress"])
            with self._moving() as weights:
                self._replica.drop_lead(weights)

    def _parts(self) -> dict[str, Part]:
        point = map(interop.as_tensor, self._replica.point.values)
        return super()._parts() | {f"point {i}": part_for(each) for i, each in enumerate(point)}

    def _before_serving(self) -> None:
        self._exchange(sends=False)

    def _offer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        history, theirs, start = self._history, Mark(*request["landed"]), Mark(*request["start"])
        with self._rounds.changed:
            missed = [] if request["whole"] else history.since(theirs)
            rounds = history.since(history.landed) if missed is None else missed
        digests, syncs = request["digests"], self._replica.syncs
        if missed is not None:
            digests = {name: each for name, each in digests.items() if not name.startswith("point")}
        answer = super()._offer({"digests": digests})
        answer |= {"rests": self._resting_since == syncs, "syncs": syncs}
        answer["rounds"] = [each for each in rounds or () if each.after.rounds <= start.rounds]
        if missed is None:
            memory = self._belongings.memory(roughly=True)
            answer |= {"shared": self._replica.shared_state(), "memory": memory}
        elif request["digests"]:
            answer["mark"] = theirs
        return answer

    @uncompiled
    def stats(self) -> dict[str, Any]:
        """As for `Trickle`, and this worker's `name` and those of all `workers` that take part."""
        stats = super().stats()
        if self._home.is_first:
            names = [name for name, each in self._named.items() if each.numel()]
            stats |= pace_stats(self._replica, names)
        return stats

    def _live_totals(self) -> dict[str, float]:
        totals = super()._live_totals()
        if self._home.is_first:
            totals["coding_seconds"] = self._replica.coding_seconds
            totals["waiting_seconds"] = self._replica.waiting_seconds
        return totals

    def _own_state(self) -> dict[str, Any]:
        if not self._home.is_first:
            return {}
        state = tree_map_only(np.ndarray, interop.as_tensor, self._replica.state_dict())
        digests = self._guard.digests().hex() if self._has_begun else self._saved_digests
        own = {"worker": state | {"weights": digests}} if digests else {}
        return super()._own_state() | own

    def _load_own_state(self, choices: Mapping[str, Any]) -> None:
        if not self._home.is_first or "worker" not in choices:
            return
        mark = self._saved_mark(choices)
        try:
            state: Any = tree_map_only(Tensor, interop.as_numpy, choices["worker"])
            digests = str(state["weights"])
            self._replica.load_state_dict(state)
        except (IndexError, KeyError, TypeError) as error:
            raise ValueError(f"Trickle's state is malformed: {error!r}") from None
        self._saved_digests = digests
        self._history.begin_at(mark)
