"""What `register` returns: an engine with a choice of codecs, in step with the optimizer."""

import json
import struct
import weakref
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from thinwire.arrays.interop import as_tensor
from thinwire.arrays.uncompiled import uncompiled
from thinwire.codecs.base import Codec
from thinwire.codecs.state import Step
from thinwire.codecs.stateful import Stateful
from thinwire.codecs.trickle import Trickle
from thinwire.codecs.wrappers import CodecLike
from thinwire.collectives.agreement import swap_json
from thinwire.collectives.bundles import Bundle
from thinwire.collectives.engine import Engine
from thinwire.collectives.holdings import View
from thinwire.collectives.link import FAR, least, round_trip
from thinwire.collectives.mean import Peers
from thinwire.collectives.transport import Alone
from thinwire.errors import PeerError
from thinwire.pytorch.choice import CodecChoice
from thinwire.pytorch.ledger import EXCHANGES, PROBES, Ledger, checked_totals
from thinwire.pytorch.optimizer_sync import OptimizerSync
from thinwire.pytorch.parameters import trainable
from thinwire.pytorch.streams import OneStream

_STATE_VERSION = 2
_KEYS = ("codec", "parameters", "world size", "rank", "machines", "steps", "carried", "choices")
_START = struct.Struct("<QI")  # a rank's steps, and a checksum of what it has learned
_RESUMING = 2**64 - 1  # in place of the steps, from a rank that is about to read a checkpoint
# Values a second that no backward pass exceeds, with their coding.
_HOST_PACE, _GPU_PACE = 4e8, 4e9


class Hook:
    """The compression of one model's gradients."""

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        codec: CodecLike | None,
        others: Sequence[torch.Tensor] = (),
    ) -> None:
        """`others` are parameters that are not expected in an exchange, but may turn up in one."""
        self._parameters = [*parameters.values(), *others]
        self._shapes = [[name, list(tensor.shape)] for name, tensor in parameters.items()]
        self._choice, self._streams = CodecChoice(codec, parameters), OneStream()
        me = weakref.proxy(self)  # a cycle would keep the weights until the next collection
        self._engine = Engine([Peers(Alone(), (0,))], self._choice.policy, lambda: me._describe())
        self._sync: OptimizerSync | None = None
        self._order: list[int] = []  # in which FSDP's units travel
        self._has_begun, self._plain_before = False, 0
        self.ledger = Ledger()

    @property
    def codec(self) -> Codec | Stateful | Trickle:
        """The codec that was named, or else the one that most values travel in now."""
        return self._choice.commonest_codec()

    def sync(self) -> None:
        """Give all ranks the same weights; call it on all. Only under `Trickle` do they differ."""

    @uncompiled
    def stats(self) -> dict[str, Any]:
        """This rank's totals for the whole run, which go on from a loaded state.

        `bytes_plain` is what would have been sent without thinwire, and `bytes_saved` that less
        `bytes_sent`. `traffic` has both by kind, and `left_out` names what neither counts. Bytes
        that stay inside a machine count only if there is no other machine. `steps` counts
        exchanges, and `counted_steps` those that the totals cover. The `choices` of "auto" are the
        step and codec of each, and the link's speed that led to it. `tensors` has each
        parameter's present `codec`, `bits` per value and measured `noise`.
        """
        return {
            "codec": str(self.codec),
            "steps": self._engine.steps,
            **self.ledger.stats(self._live_totals()),
            "choices": [
                {"step": step, "codec": "default" if on else "none", "link_mbit": speed * 8e-6}
                for step, on, speed in self._choice.timed_choices()
            ],
            "tensors": self._choice.tensor_stats(),
        }

    def _live_totals(self) -> dict[str, float]:
        """As the `Ledger` needs them."""
        engine, auto = self._engine, self._choice.auto
        return {
            "counted_steps": engine.steps,
            "coding_seconds": engine.coding_seconds,
            "waiting_seconds": engine.waiting_seconds,
            f"{EXCHANGES} sent": engine.traffic.sent,
            f"{PROBES} sent": auto.probed_bytes if auto else 0,
            f"{EXCHANGES} plain": engine.traffic.plain,
        }

    @uncompiled
    def metrics(self) -> dict[str, float]:
        """The main figures of `stats`, for a logger. The noise is that of the noisiest tensor."""
        totals = self.ledger.stats(self._live_totals())
        figures = {name: totals[name] for name in ("bytes_sent", "bytes_plain", "waiting_seconds")}
        noises = self._choice.watch.noise() if self._choice.watch else np.zeros(0)
        if len(measured := noises[~np.isnan(noises)]):
            figures["noise"] = measured.max()
        return {f"thinwire/{name}": float(value) for name, value in figures.items()}

    @uncompiled
    def state_dict(self) -> dict[str, Any]:
        """What a run needs to continue bit for bit; it loads with `weights_only=True`.

        With a stateless codec, any rank's state serves all ranks, at any world size. With
        feedback or momentum each rank saves its own.
        """
        with self._streams.again():
            if self._sync:
                self._sync.settle()
            state, learned = self._engine.state_dict(), self._choice.state_dict()
        for entry in (entry for entries in state["carried"].values() for entry in entries):
            entry["values"] = as_tensor(entry["values"])
        identity = {"codec": str(self._choice.asked), "parameters": self._shapes}
        # torch.distributed.checkpoint loads only the keys of a new hook's state, and needs them
        # all. To it a tuple is one value, so its contents may differ between runs and formats.
        totals = self.ledger.state_dict(self._live_totals())
        choices = (learned | {"order": [*self._order], "totals": totals} | self._own_state(),)
        return {"version": _STATE_VERSION, **identity, **state, "choices": choices}

    @uncompiled
    def load_state_dict(
        self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, strict: bool = True
    ) -> None:
        """Continue from `state_dict`, or from a list of every rank's; call it on every rank.

        From a list, residuals and momentum are divided anew, at any world size. From one state,
        those of another rank or world are refused, or with `strict=False` replaced by zeros.
        """
        states = [
            *map(self._checked, state if isinstance(state, list | tuple) and state else [state])
        ]
        steps, carried = self._engine.read_states(states, strict)
        choices = states[min(self._engine.placement()["rank"], len(states) - 1)]["choices"]
        order = choices.get("order", self._order)
        if type(order) is not list or len({i for i in order if type(i) is int}) != len(order):
            raise ValueError("the order in the hook's state is malformed")
        totals = checked_totals(choices.get("totals", {}))
        self._load_own_state(choices)
        self._engine.resume(steps, carried)
        self.ledger.resume(totals, self._live_totals())
        self._order = [*order]

    def _own_state(self) -> dict[str, Any]:
        return {}

    def _load_own_state(self, choices: Mapping[str, Any]) -> None:
        """A malformed state raises, and changes nothing."""
        self._choice.load_state_dict(choices)

    def _checked(self, state: Any) -> dict[str, Any]:
        """The state in the present format, with its choices taken from their tuple."""
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError("this is not a hook's state_dict: it has no version")
        if repr(version := state["version"]) not in ("1", repr(_STATE_VERSION)):
            raise ValueError(f"the state has version {version}, which this release cannot read")
        if missing := [key for key in _KEYS if key not in state]:
            raise ValueError(f"the hook's state lacks {missing[0]!r}")
        if repr(state["codec"]) != repr(asked := str(self._choice.asked)):
            raise ValueError(
                f"the state was saved with codec {state['codec']}, not {asked}; to change the "
                "codec, load the model and the optimizer but not the hook"
            )
        saved = state["parameters"] if isinstance(state["parameters"], list) else [None]
        for old, new in zip([*saved, "no more"], [*self._shapes, "no more"], strict=False):
            if repr(old) != repr(new):
                raise ValueError(f"the state is another model's: it has {old} in place of {new}")
        match ({"auto": state["choices"]},) if version == 1 else state["choices"]:
            case [Mapping() as choices]:
                return {**state, "choices": choices}
        raise ValueError("the choices in the hook's state are malformed")

    def __reduce__(self) -> tuple[Any, ...]:
        """A hook belongs to its model and process, so a copy is only a record."""
        state = self.state_dict()  # which brings the noise up to date
        return HookRecord, (self.codec, self.stats(), state)

    def follow(self, scaler: Any, optimizer: Any) -> None:
        """Take each step's settings from these. Trainers make new ones for a second run."""
        if self._sync:
            with self._streams.again():
                self._sync.settle()
        if isinstance(codec := self._choice.asked, Stateful):
            self._sync = OptimizerSync(codec, self._parameters, optimizer, scaler, self._streams)

    def learned(self) -> dict[str, Any]:
        """What decides the messages, and so must be the same on all ranks."""
        checksum = self._choice.watch and self._choice.watch.checksum()
        return {"auto": self._choice.timed_choices(), "order": self._order, "checksum": checksum}

    def everyones(self, value: object) -> list[Any]:
        """The `value` of each rank that the hook exchanges with, as JSON gives it back."""
        values = [value]
        for transport, *_ in self._engine.groups:
            values = [each for some in swap_json(transport, json.dumps(values)) for each in some]
        return values

    def _settings(self) -> dict[str, Any]:
        """On which the ranks must agree before any payload."""
        return {
            "call": "register",
            "codec": self._choice.asked,
            "seed": self._choice.recipe.codec.seed,
            "parameters": self._shapes,
            "dtypes": [each.dtype for each in self._parameters[: len(self._shapes)]],
        }

    def _describe(self) -> tuple[Sequence[Bundle], Sequence[View]]:
        """As an `Engine` needs it."""
        return (), ()

    def _join(self, groups: Sequence[Peers], ends_early: bool = False) -> None:
        self._engine.regroup(groups, ends_early)
        self._ranks_per_link = max(each.ranks_per_link for each in groups if not each.are_near)

    def _allow_for_latency(self, place: torch.device, may_lag: bool = True) -> None:
        """For gradients that cross between machines. All ranks must call this."""
        groups = self._engine.groups
        seconds = np.array([max(round_trip(t, 1) if max(m) else 0 for t, m, _ in groups)])
        for transport, machines, _ in groups:
            seconds = -least(transport, -seconds)
            transport.expect_messages(machines)
        self.ledger.round_trip = float(seconds[0])
        if may_lag and seconds[0] >= FAR:  # it keeps more messages in flight, which takes memory
            pace = _HOST_PACE if place.type == "cpu" else _GPU_PACE
            self._engine.lag = int(seconds[0] / 2 * pace)

    def check_all_resume(self, resumes: bool) -> None:
        """Raise unless all ranks resume or none. The first step does this for one that does not."""
        self._starts(_RESUMING if resumes else 0, 0)

    def _starts(self, steps: int, checksum: int) -> list[tuple[int, int]]:
        joined = _START.pack(steps, checksum)
        for transport, *_ in self._engine.groups:
            joined = bytes(transport.gather(joined))
        starts = [*_START.iter_unpack(joined)]
        resume = [each == _RESUMING for each, _ in starts]
        if len(set(resume)) > 1:
            raise PeerError(
                f"rank {resume.index(True)} resumes from a checkpoint, and rank "
                f"{resume.index(False)} from none; name one that every machine has"
            )
        return starts

    def _check_same_start(self) -> None:
        """Ranks that start with different codecs would abort or hang before the check of seeds."""
        if self._has_begun:
            return
        checksum = zlib.crc32(repr(self.learned()).encode())
        first, *others = self._starts(self._engine.steps % _RESUMING, checksum)
        for rank, start in enumerate(others, 1):
            if start != first:
                subject = f"the step: {first[0]} on rank 0, {start[0]} on rank {rank}"
                if start[0] == first[0]:
                    subject = "the codec, as their states are from different runs"
                raise PeerError(
                    f"ranks disagree on {subject}; load the hook's state on all ranks or on none"
                )
        self._has_begun = True

    def _next_step(self) -> Step:
        self._check_same_start()
        self._choice.begin_step()
        self._engine.policy = self._choice.policy
        return self._sync.step(self._engine.state) if self._sync else Step(self._engine.state)

    def _finish_step(self, crossed_all_links: bool = True) -> None:
        engine = self._engine
        self._choice.before_finish()
        engine.finish()
        if self._sync:
            self._sync.exchanged(engine.state)
        else:
            engine.settle()
        if crossed_all_links:
            on_link = (engine.traffic.plain - self._plain_before) * self._ranks_per_link
            self._choice.after_finish(engine.steps, int(on_link))
        self._plain_before = engine.traffic.plain


@dataclass
class HookRecord:
    """What a hook was when it was copied or pickled. A new hook can load its `state_dict()`."""

    codec: Codec | Stateful | Trickle
    _stats: dict[str, Any]
    _state: dict[str, Any]

    def stats(self) -> dict[str, Any]:
        return self._stats

    def state_dict(self) -> dict[str, Any]:
        return self._state


class IdleHook(Hook):
    """Stands in where nothing is exchanged, so that a script also runs on its own."""

    def __init__(self, model: torch.nn.Module, codec: CodecLike | None, optimizer: Any) -> None:
        super().__init__(trainable(model), codec)
        self.follow(False, optimizer)

    def follow(self, scaler: Any, optimizer: Any) -> None:
        super().follow(False, optimizer)
        if self._sync and self._sync.momentum:
            self._sync.momentum.leave_to_optimizer()
