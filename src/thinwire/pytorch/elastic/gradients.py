"""A mean of gradients in every step, among workers that come and go.

Each step is a round. Its messages say which parameters were used, and hold a `Likeness`. The
gradients go through an engine, and a worker prepares the round once it has their mean. Until the
round is committed, it keeps its own gradients, so it can send them again among the survivors.
"""

import contextlib
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from thinwire.arrays import interop
from thinwire.codecs.plan import Placed
from thinwire.codecs.wrappers import CodecLike
from thinwire.collectives.bundles import Whole
from thinwire.collectives.elastic.history import Round
from thinwire.collectives.elastic.meeting import Meeting
from thinwire.collectives.elastic.transport import MeetingEnded, MeetingTransport
from thinwire.collectives.engine import Engine
from thinwire.collectives.mean import Peers, quantisations
from thinwire.private_names import private
from thinwire.pytorch import ddp_model
from thinwire.pytorch.call import Call, CallWithOutput
from thinwire.pytorch.choice import CodecChoice
from thinwire.pytorch.elastic.belongings import packed, unpacked
from thinwire.pytorch.elastic.hook import ElasticHook, Options, Part, part_for
from thinwire.pytorch.elastic.likeness import Likeness
from thinwire.pytorch.equalise import spread
from thinwire.pytorch.parameters import real, refuse_thawed

_tensors_in = private(torch.nn.parallel.distributed, "_find_tensors")
_after_backward = private(torch.autograd.Variable, "_execution_engine.queue_callback")
_LEARNED = struct.Struct("<QIQ")  # a watch's age and checksum, and the length of its state


class _Bucket:
    """The parameters of one type on one device, in a flat buffer."""

    def __init__(self, parameters: list[Tensor], indices: list[int]) -> None:
        own = [real(parameters[index]) for index in indices]
        sizes, self.indices = [each.numel() for each in own], indices
        self.flat = own[0].new_empty(sum(sizes), requires_grad=False)
        self.views = [part.view_as(x) for part, x in zip(self.flat.split(sizes), own, strict=True)]
        starts = [each.storage_offset() for each in self.views]
        placed = [*map(Placed, indices, starts, (tuple(each.shape) for each in own))]
        all_sizes = [real(each).numel() for each in parameters]
        self.bundle = Whole(placed, interop.as_dtype(self.flat.dtype), all_sizes)


class ElasticGradients(ElasticHook):
    """A step is a backward pass outside `no_sync()`."""

    _replays = False

    def __init__(self, model: nn.Module, codec: CodecLike | None, options: Options) -> None:
        if ddp_model.sparse_tables(model):
            raise ValueError('build embeddings with sparse=False, or use "trickle"')
        super().__init__(model, codec, options)
        kinds: dict[object, list[int]] = {}
        for index, each in enumerate(self._parameters):
            kinds.setdefault((each.dtype.to_real(), each.device), []).append(index)
        self._buckets = [_Bucket(self._parameters, indices) for indices in kinds.values()]
        self._meeting: Meeting | None = None  # that the engine belongs to
        self._exchanger, self._learned = self._engine, None
        self._syncs, self._is_queued = True, False
        self._has_gradients = self._awaits_optimizer = False
        self._likeness = Likeness(self._optimizers)
        self._attach()
        self._handles.append(model.register_forward_hook(CallWithOutput(self._on_output)))
        on_gradient = unserializable_hook(Call(self._on_gradient))
        self._handles += [
            p.register_post_accumulate_grad_hook(on_gradient) for p in self._parameters
        ]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's, which serves too: passes in here only add to the gradients."""
        before, self._syncs = self._syncs, False
        try:
            with getattr(self._model, "no_sync", contextlib.nullcontext)():
                yield
        finally:
            self._syncs = before

    def _before_step(self) -> None:
        self._is_queued = False
        self.join()

    def _join_job(self) -> None:
        self._lead(self._catch_up)

    def _on_output(self, output: Any) -> None:
        syncs = self._syncs and getattr(self._model, "require_backward_grad_sync", True)
        if syncs or self._awaits_optimizer:
            for each in _tensors_in(output):
                if each.grad_fn and not torch.compiler.is_compiling():
                    each.register_hook(Call(self._on_backward if syncs else self._notice_skip))

    def _notice_skip(self) -> None:
        """Averaged gradients may be cleared with no optimizer's step, as by a scaler's skip."""
        gradients = (each.grad for each in self._parameters if each.grad is not None)
        self._awaits_optimizer = self._awaits_optimizer and any(each.any() for each in gradients)

    def _on_gradient(self) -> None:
        self._has_gradients = True

    def _on_backward(self) -> None:
        if self._is_queued:
            return
        self._notice_skip()
        if self._awaits_optimizer:  # a newcomer could not know how many passes are left
            raise RuntimeError(
                "this pass adds to gradients that have been averaged; run all but a step's last "
                "pass inside `with hook.no_sync():`"
            )
        self._is_queued = True
        # Twice, to come after what DDP queues during the pass.
        _after_backward(lambda: _after_backward(self._average))

    def _on_step(self, optimizer: Any) -> None:
        self._awaits_optimizer = False
        if self._has_gradients and not self._is_closed:
            raise RuntimeError(
                "the optimizer stepped with gradients that were not averaged; a step's last pass "
                "must go through the output of the model that was registered, outside no_sync()"
            )

    def _average(self) -> None:
        self._is_queued = False
        if not self._has_gradients:  # as in torch.autograd.grad
            return
        refuse_thawed(self._frozen)
        used = self._lead(self._exchange)
        self._home.share_tensors(each.flat for each in self._buckets)
        for bucket in self._buckets:
            for index, mean in zip(bucket.indices, bucket.views, strict=True):
                parameter = self._parameters[index]
                if not used[index]:
                    parameter.grad = None
                    continue
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                real(parameter.grad.detach()).copy_(mean)
        self._has_gradients, self._awaits_optimizer = False, True
        self._count_step()

    def _catch_up(self) -> bool:
        """Get the job's state, unless this worker's is it. Say whether it has changed."""
        rounds, has_changed = self._rounds, False
        while True:
            self._wait(lambda: rounds.running, serves=False)
            if rounds.is_active:
                return has_changed
            if (answer := self._fetch([*self._parts()])) and self._accept(answer):
                self._load_progress(answer["progress"])
                has_changed = True
                with rounds.changed:
                    rounds.is_active |= self._history.is_whole

    def _exchange(self) -> list[bool]:
        """On the first rank: leave the mean in the buckets, and say which parameters have one."""
        rounds, history, is_outdated = self._rounds, self._history, False
        while True:
            is_outdated |= self._catch_up()
            with rounds.changed:
                committed, meeting = history.take(), rounds.running
                if not committed and meeting and rounds.may_speak:
                    used = bytes(each.grad is not None for each in self._parameters)
                    message = b"" if is_outdated else used + self._likeness.own(self._own_steps)
                    rounds.speak(not is_outdated, [message], holds=True)
                else:
                    meeting = None
            if committed:
                return self._scale(committed[0])
            if meeting:
                with contextlib.suppress(MeetingEnded):
                    self._take_mean(meeting, is_outdated)
                    self._prepare(meeting)

    def _prepare(self, meeting: Meeting) -> None:
        rounds, history = self._rounds, self._history
        with rounds.changed:
            meeting.is_held = False
            rounds.advance()
        self._wait(lambda: history.head != history.landed or rounds.meeting is not meeting, False)

    def _scale(self, committed: Round) -> list[bool]:
        """A worker whose gradients were of outdated weights has sent zeros."""
        count = len(self._parameters)
        messages = {name: each for name, each in committed.messages.items() if len(each)}
        self._likeness.check({name: each[count:] for name, each in messages.items()}, self._name)
        if 0 < len(messages) < committed.workers:
            for bucket in self._buckets:
                bucket.flat.mul_(committed.workers / len(messages))
        return np.any([np.zeros(count), *(each[:count] for each in messages.values())], 0).tolist()

    def _take_mean(self, meeting: Meeting, is_outdated: bool) -> None:
        for bucket in self._buckets:
            for index, view in zip(bucket.indices, bucket.views, strict=True):
                gradient = None if is_outdated else self._parameters[index].grad
                view.zero_() if gradient is None else view.copy_(real(gradient.detach()))
        if meeting is not self._meeting:
            self._regroup(meeting)
        if len(meeting.players) == 1:
            return
        engine, choice = self._exchanger, self._choice
        choice.begin_step()
        engine.policy, engine.steps, watch = choice.policy, self.steps, choice.looking
        engine.begin()
        started = [(each, interop.as_buffer(each.flat)) for each in self._buckets]
        for bucket, values in started:
            if watch:
                watch.see(bucket.flat, bucket.bundle.placed)
            engine.start(bucket.bundle, values)
        if not (needs_means := watch and watch.needs_means):
            choice.before_finish()
        engine.wait()
        for bucket, values in started:
            if (mean := interop.as_tensor(values)).data_ptr() != bucket.flat.data_ptr():
                bucket.flat.copy_(mean)  # from the host, for a device without kernels
            if watch and needs_means:
                watch.see_mean(bucket.flat, bucket.bundle.placed)
        if needs_means:
            choice.before_finish()
        engine.finish()

    def _regroup(self, meeting: Meeting) -> None:
        """A new engine and watch, which goes on from what the most experienced worker learned."""
        self._learned = self._watch_state()
        transport = MeetingTransport(self._rounds, meeting, self._wait)
        machines, old = range(transport.size), self._exchanger
        self._choice = choice = CodecChoice(self._choice.asked, self._named)
        self._exchanger = engine = Engine([Peers(transport, machines)], choice.policy)
        engine.coding_seconds, engine.waiting_seconds = old.coding_seconds, old.waiting_seconds
        choice.connect(engine, self._buckets[0].flat.device, quantisations(machines), False)
        if watch := choice.watch:
            watch.load_state_dict(self._learned)
            state = np.frombuffer(packed(watch.state_dict()), np.uint8).copy()
            own = _LEARNED.pack(watch.age, watch.checksum(), len(state))
            everyones = [*_LEARNED.iter_unpack(transport.gather(own))]
            source = everyones.index(best := max(everyones))
            ranks = [source, *(rank for rank in machines if everyones[rank][:2] != best[:2])]
            if transport.rank in ranks:
                state = state if transport.rank == source else np.empty(best[2], np.uint8)
                spread(transport, [ranks], state)
                watch.load_state_dict(unpacked(state))
        self._meeting = meeting

    def _watch_state(self) -> Any:
        return self._choice.watch.state_dict() if self._choice.watch else self._learned

    def _parts(self) -> dict[str, Part]:
        weights = {f"weights {i}": part_for(each) for i, each in enumerate(self._parameters)}
        memory = Part(self._belongings.memory, self._belongings.load_memory)
        return super()._parts() | weights | {"memory": memory}

    def _live_totals(self) -> dict[str, float]:
        times = ("coding_seconds", "waiting_seconds")
        return super()._live_totals() | {name: getattr(self._exchanger, name) for name in times}

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"watch": self._watch_state()}

    def _load_own_state(self, choices: Mapping[str, Any]) -> None:
        mark, trial = self._saved_mark(choices), CodecChoice(self._choice.asked, self._named)
        trial.connect(self._engine, self._buckets[0].flat.device, 1, False)
        trial.load_state_dict(choices)
        self._learned = choices.get("watch")
        self._history.begin_at(mark)
