"""What the hooks for workers that come and go have in common: joining, and handing over state.

A worker that lacks the job's state asks one that has it, and names digests of the parts that it
holds. The answer is one packet, of the parts that differ.
"""

import json
import logging
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from thinwire.arrays.uncompiled import uncompiled
from thinwire.codecs.wrappers import CodecLike
from thinwire.collectives.elastic.history import History, Mark, Round
from thinwire.collectives.elastic.meeting import Kind
from thinwire.collectives.elastic.membership import Coordinator, Membership
from thinwire.collectives.elastic.rounds import Rounds, Terms
from thinwire.pytorch.call import Call
from thinwire.pytorch.elastic.belongings import Belongings, digest_of, packed, unpacked
from thinwire.pytorch.elastic.home import Home
from thinwire.pytorch.equalise import has_own_bytes
from thinwire.pytorch.hook import Hook
from thinwire.pytorch.ledger import EXCHANGES, START_UP
from thinwire.pytorch.optimizer_sync import in_backward
from thinwire.pytorch.optimizers import Optimizers, is_sharded
from thinwire.pytorch.parameters import in_memory_order, trainable

_SAMPLE = 4096  # values
_log = logging.getLogger("thinwire")


class Options(NamedTuple):
    coordinator: Callable[[], Coordinator]  # called on the worker's first rank
    optimizer: Any
    extras: Mapping[str, Any]
    min_workers: int
    patience: float
    timeout: float


class Part(NamedTuple):
    """Of a worker's state."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


class ElasticHook(Hook):
    """`steps` counts the job's steps, and jumps when this worker catches up with the others."""

    _replays: bool  # whether a worker can catch up from old rounds, while new ones go on

    def __init__(self, model: nn.Module, codec: CodecLike | None, options: Options) -> None:
        self._model = model
        self._module = module = (
            model.module if isinstance(model, DistributedDataParallel) else model
        )
        self._named = trainable(module)
        super().__init__(self._named, codec)
        self._optimizers = Optimizers(options.optimizer, self._parameters)
        if any(map(is_sharded, self._optimizers.each)):
            raise ValueError("a newcomer needs a whole optimizer, and ZeRO's is sharded")
        self._belongings = Belongings(self._optimizers.each, options.extras)
        optimized = (each for group in self._belongings.groups for each in group["params"])
        if not all(self._optimizers.holds(each) for each in optimized if each.requires_grad):
            raise ValueError("the optimizer trains parameters outside the model; put them in it")
        self._home = Home(model)
        trained = set(self._parameters)
        self._frozen = {n: each for n, each in module.named_parameters() if each not in trained}
        self._nbytes = sum(each.nbytes for each in self._parameters)
        values = sum(each.numel() for each in self._parameters)
        self._history = History(4 * values * self._replays)
        job = self._job() | {"min_workers": str(options.min_workers)}
        terms = Terms(job, options.min_workers, options.patience, self._replays)
        self._workers: list[str] = []
        self._frozen_digests: dict[str, tuple[str, str]] = {}  # of a sample, and of all
        self._was_handed = self._is_closed = False
        self._handed_bytes = self._own_steps = 0

        def connect() -> str:
            coordinator = options.coordinator()
            self._rounds = Rounds(coordinator.name, terms, self._history)
            self._membership = Membership(coordinator, self._rounds, options.timeout)
            self._leave = weakref.finalize(self, self._membership.close)
            return coordinator.name

        self._name = self._home.lead(connect)

    def _attach(self) -> None:
        """Last, so that a refused call leaves the model as it was."""
        self._handles = [self._model.register_forward_pre_hook(Call(self._on_forward, keeps=True))]
        self._optimizers.after_step(self._on_step)

    def _buffers(self) -> list[Tensor]:
        """Asked each time, as modules may replace theirs."""
        parameters, state = {*self._module.parameters()}, self._module.state_dict(keep_vars=True)
        tensors = (each for each in state.values() if isinstance(each, Tensor))
        return [each for each in tensors if each not in parameters and has_own_bytes(each)]

    def _fixed_tensors(self) -> list[Tensor]:
        return [*filter(has_own_bytes, self._frozen.values()), *self._buffers()]

    def _job(self) -> dict[str, str]:
        tensors = [*self._parameters, *self._fixed_tensors()]
        forms = [[str(each.dtype), *in_memory_order(each).shape] for each in tensors]
        digest = xxhash.xxh3_64_hexdigest(json.dumps([self._shapes, forms]).encode())
        optimizers = self._optimizers.each
        return {
            "protocol": "1",
            "codec": str(self._choice.asked),
            "model": f"{len(tensors)} tensors, whose names, shapes and types hash to {digest}",
            "optimizer": str([f"{type(o).__name__} of {len(o.param_groups)}" for o in optimizers]),
            "extras": str(sorted(self._belongings.extras)),
        }

    @property
    def steps(self) -> int:
        return self._engine.steps

    @uncompiled
    def join(self) -> None:
        """Wait for the job's state. The first training forward pass would do so too."""
        if not self._has_begun:
            self._join_job()

    def _join_job(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Leave the job. That also happens when the process exits."""
        self._is_closed = True
        for handle in self._handles:
            handle.remove()
        if self._home.is_first:
            self._leave()

    def _on_forward(self) -> None:
        if torch.is_grad_enabled() and not in_backward():
            self._before_step()

    def _before_step(self) -> None:
        raise NotImplementedError

    def _on_step(self, optimizer: Any) -> None:
        raise NotImplementedError

    def _lead(self, action: Callable[[], Any]) -> Any:
        """Run it on the first rank, once that has joined. Pass on any state that it is handed."""
        if self._is_closed:
            raise RuntimeError("this worker has left the job")

        def on_first() -> list[Any]:
            if not self._has_begun:
                self._before_joining()
                self._membership.start()
            self._has_begun, self._was_handed = True, False
            try:
                with self._rounds.changed:
                    self._rounds.attend()
                return [action(), self._was_handed, self._rounds.workers]
            finally:
                with self._rounds.changed:
                    self._rounds.look_away()

        result, was_handed, self._workers = self._home.lead(on_first)
        self._has_begun, home, own = True, self._home, self._belongings
        if was_handed and home.size > 1:
            home.share_tensors([*self._parameters, *self._fixed_tensors()])
            given = packed([own.memory(), self._progress()]) if home.is_first else b""
            memory, progress = unpacked(home.share_bytes(given))
            if not home.is_first:
                own.load_memory(memory)
                self._load_progress(progress)
        return result

    def _before_joining(self) -> None:
        pass

    def _wait(self, is_over: Callable[[], object], serves: bool = True) -> None:
        def meanwhile() -> None:
            self._home.pulse()
            if serves:
                self._serve()

        self._membership.wait(is_over, meanwhile)

    def _progress(self) -> dict[str, Any]:
        return self._belongings.progress() | {"steps": self.steps}

    def _load_progress(self, progress: Mapping[str, Any]) -> None:
        self._belongings.load_progress(progress)
        self._engine.steps = progress["steps"]

    def _parts(self) -> dict[str, Part]:
        """In the order of loading."""
        frozen = {f"frozen {n}": x for n, x in self._frozen.items() if has_own_bytes(x)}
        buffers = {f"buffer {i}": each for i, each in enumerate(self._buffers())}
        return {name: part_for(each) for name, each in (frozen | buffers).items()}

    def _digests(self, names: Iterable[str]) -> dict[str, str]:
        """A frozen base may be most of a model. It is read again only if a sample has changed."""
        parts, known, digests = self._parts(), self._frozen_digests, {}
        for name in names:
            value = parts[name].get()
            if not name.startswith("frozen"):
                digests[name] = digest_of(value)
                continue
            sample = digest_of(value.flatten()[:: value.numel() // _SAMPLE | 1])
            if name not in known or known[name][0] != sample:
                known[name] = sample, digest_of(value)
            digests[name] = known[name][1]
        return digests

    def _offer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """All of an answer, with the parts that have been asked for by name."""
        parts = self._parts()
        own = self._digests(request["digests"])
        differing = {n: parts[n].get() for n, each in own.items() if each != request["digests"][n]}
        landed = [*self._history.landed]
        return {"mark": landed, "rounds": [], "parts": differing, "progress": self._progress()}

    def _serve(self) -> None:
        """Answer the workers that ask for the state. It must be at the history's landed mark."""
        rounds = self._rounds
        with rounds.changed:
            if not (meeting := rounds.running) or not rounds.is_active:
                return
            asking = [each for each in meeting.players if meeting.inbox[Kind.REQUEST, each]]
        if asking:
            self._before_serving()
        for name in asking:
            request = json.loads(meeting.inbox[Kind.REQUEST, name].popleft().tobytes())
            answer = packed(self._offer(request) | {"donor": rounds.name})
            with rounds.changed:
                if rounds.meeting is meeting:
                    meeting.send(Kind.STATE, [name], answer)

    def _before_serving(self) -> None:
        pass

    def _donor(self) -> str | None:
        """Whom to ask in the running meeting, unless this worker held the state at its start."""
        meeting = self._rounds.running
        assert meeting
        assert meeting.verdict
        donors, place = meeting.verdict.donors, meeting.players.index(self._name)
        return None if self._name in donors else donors[place % len(donors)]

    def _fetch(self, names: list[str]) -> dict[str, Any] | None:
        """Ask for these parts. There is no answer if the workers change meanwhile."""
        rounds, history, digests = self._rounds, self._history, self._digests(names)
        with rounds.changed:
            if not (meeting := rounds.running) or not (donor := self._donor()):
                return None
            marks = {"landed": history.landed, "start": history.start, "whole": history.is_whole}
            rounds.gift = None
            meeting.send(Kind.REQUEST, [donor], json.dumps(marks | {"digests": digests}).encode())
        self._wait(lambda: rounds.gift is not None or rounds.meeting is not meeting, serves=False)
        with rounds.changed:
            gift, rounds.gift = rounds.gift, None
        if gift is None:
            return None
        self._handed_bytes += len(gift)
        return unpacked(gift)

    def _accept(self, answer: Mapping[str, Any]) -> bool:
        """Load the answer's parts, if they are of the history that goes on."""
        rounds, mark = self._rounds, Mark(*answer["mark"])
        given = [Round(Mark(*a), Mark(*b), *rest) for a, b, *rest in answer["rounds"]]
        with rounds.changed:
            meeting = rounds.meeting
        # The donor may have been the first to commit a round.
        self._wait(lambda: not self._is_preparing(mark) or rounds.meeting is not meeting, False)
        with rounds.changed:
            # In between two meetings, this worker has told the others how far it is.
            if not (rounds.running and self._history.graft(mark, given)):
                return False
        for name, part in self._parts().items():
            if name in answer["parts"]:
                part.set(answer["parts"][name])
                self._frozen_digests.pop(name, None)
        self._was_handed = True
        _log.info("thinwire: step %d, from %s", answer["progress"]["steps"], answer["donor"])
        return True

    def _is_preparing(self, mark: Mark) -> bool:
        return bool((prepared := self._history.prepared) and prepared.after == mark)

    @uncompiled
    def stats(self) -> dict[str, Any]:
        """As for other hooks, and this worker's `name` and those of all `workers` that take part.

        The first rank of each worker does all its sending.
        """
        workers = self._rounds.workers if self._home.is_first else self._workers
        own = {"name": self._name, "workers": [*workers], "bytes_fetched": self._handed_bytes}
        return super().stats() | own

    def _live_totals(self) -> dict[str, float]:
        sent = dict(self._rounds.sent) if self._home.is_first else {}
        handed = sent.pop(Kind.STATE, 0) + sent.pop(Kind.REQUEST, 0)
        return super()._live_totals() | {
            "counted_steps": self._own_steps,
            f"{EXCHANGES} sent": sum(sent.values()),
            f"{START_UP} sent": handed,
            f"{START_UP} plain": handed,
        }

    def _count_step(self) -> None:
        self._engine.steps += 1
        self._own_steps += 1
        if self._home.is_first and (workers := len(self._rounds.workers)):
            self._engine.traffic.plain += 2 * self._nbytes * (workers - 1) // workers

    @uncompiled
    def load_state_dict(self, state: Any, *, strict: bool = True) -> None:
        """Call it before the first step. If other workers are further, their state is taken."""
        if self._has_begun:
            raise RuntimeError("this worker has joined the job; load before the first step")
        super().load_state_dict(state, strict=strict)
        if not self._history.landed.work:  # it is from another kind of hook, or another rank
            self._history.begin_at(Mark.first(self.steps))

    def _own_state(self) -> dict[str, Any]:
        return {"mark": [*self._history.landed]} if self._home.is_first else {}

    def _saved_mark(self, choices: Mapping[str, Any]) -> Mark:
        match choices.get("mark", [*Mark.first()]):
            case [int(work), int(rounds), str(digest)] if min(work, rounds) >= 0:
                return Mark(work, rounds, digest)
        raise ValueError("the mark in the hook's state is malformed")


def part_for(tensor: Tensor) -> Part:
    return Part(tensor.detach, tensor.data.copy_)
