"""Messages over a backend of torch.distributed that sends from host memory."""

import contextlib
import functools
import os
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from thinwire._kernels.dtypes import Array
from thinwire.collectives import relay
from thinwire.collectives.agreement import name_ranks
from thinwire.collectives.process_group import OPENERS, TorchTransport, backends_of
from thinwire.collectives.standing import LONGEST_MESSAGE, StandingReceives
from thinwire.collectives.transport import Transport, Wait
from thinwire.errors import PeerError
from thinwire.private_names import private

_GREETING = struct.Struct("<BQ?")  # a transport's opener and number, and whether there are threads
_MOST_MACHINES = 16  # for standing receives, which take memory for each peer
_record_calls = private(torch.autograd, "_enable_record_function")


def _tensor(buffer: Array) -> torch.Tensor:
    # PyTorch has no read-only tensors, and warns.
    return torch.from_numpy(buffer if buffer.flags.writeable else buffer.copy())


def _unprofiled(call: Callable[..., Any], *arguments: Any) -> Any:
    """For messages that outlast a step. PyTorch crashes if one outlasts the profile that saw it."""
    _record_calls(False)
    try:
        return call(*arguments)
    finally:
        _record_calls(True)


def _receive(group: Any, peer: int, tag: int, buffer: Array) -> Any:
    return group.recv([_tensor(buffer)], peer, tag)


class HostTransport(TorchTransport):
    """For gloo, which sends straight from host memory on a thread of its own."""

    def __init__(self, process_group: Any, timeout: float | None, opener: str) -> None:
        super().__init__(process_group, timeout, opener)
        self._is_checked = False
        self._standing: dict[int, StandingReceives] = {}  # by peer
        self.beside: dict[str, Transport] = {}  # for kinds of device with a backend of their own
        # Gloo's TCP transport does, and it is the default on Linux alone.
        self.takes_short_messages = (
            backends_of(process_group)["cpu"] == "gloo"
            and sys.platform == "linux"
            and os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP").startswith("TCP")
        )

    def for_place(self, place: torch.device) -> Transport:
        return self.beside[place.type].for_place(place) if place.type in self.beside else self

    def expect_messages(self, machines: Sequence[int]) -> None:
        if self.takes_short_messages and max(machines) < _MOST_MACHINES and not self.receives_ahead:
            self.receives_ahead = True
            for peer in self.peers:
                if machines[peer] != machines[self.rank]:
                    where = self.group, peer, self._standing_tag
                    post = functools.partial(_unprofiled, _receive, *where)
                    self._standing[peer] = standing = StandingReceives(post)
                    weakref.finalize(self, standing.retire, self._shared.retired).atexit = False

    def _stands_ready(self, peer: int, nbytes: int) -> bool:
        return self.receives_ahead and nbytes <= LONGEST_MESSAGE and peer in self._standing

    def start(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        return self.start_shortened(sends, receives, {})

    def start_aside(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> Wait:
        return _unprofiled(self.start, sends, receives)

    def start_shortened(
        self, sends: Mapping[int, Array], receives: Mapping[int, Array], lengths: Mapping[int, int]
    ) -> Wait:
        self._check_usable()
        pending = self._post(sends, receives, lengths)
        self._shared.under_way[id(pending)] = pending

        def wait() -> None:
            while pending:
                self._check_usable()
                peer, work = pending[0]
                self._begin_waiting([peer])
                try:
                    work.wait(self._timeout)
                except RuntimeError as error:
                    self._shared.under_way.pop(id(pending), None)
                    raise self._break([peer], error, pending) from None
                pending.popleft()
            self.awaited = None
            self._shared.under_way.pop(id(pending), None)

        return wait

    def _post(
        self, sends: Mapping[int, Array], receives: Mapping[int, Array], lengths: Mapping[int, int]
    ) -> deque[tuple[int, Any]]:
        pending: deque[tuple[int, Any]] = deque()
        lost = None
        # With no core to spare, gloo's own thread may be waiting for this one's core. If it took
        # over during a post, it would spin on the post's lock for milliseconds.
        os.sched_yield()

        def receive(peer: int, buffer: Array) -> Any:
            if self._stands_ready(peer, buffer.size):
                return self._standing[peer].take(buffer)
            return _receive(self.group, peer, self._tag, buffer)

        def send(peer: int, buffer: Array) -> Any:
            is_expected = self._stands_ready(peer, lengths.get(peer, buffer.size))
            tag = self._standing_tag if is_expected else self._tag
            return self.group.send([_tensor(buffer)], peer, tag)

        # Gloo holds a message back until its receive is posted.
        for post, buffers in (receive, receives), (send, sends):
            for peer, buffer in buffers.items():
                try:
                    if buffer.size:
                        pending.append((peer, post(peer, buffer)))
                except RuntimeError as error:
                    lost = peer, error  # go on, or the living would wait for this rank instead
        if lost:
            raise self._break([lost[0]], lost[1], pending) from None
        return pending

    def gather(self, message: bytes) -> bytearray:
        if not self._is_checked:
            with self._shared.checking:
                if not self._shared.doubt:
                    self._check_same_transport()
            self._is_checked = True
        return self._gather(message)

    def _check_same_transport(self) -> None:
        """Transports with different tags would wait for each other until the timeout."""
        ours = {each for each in threading.enumerate() if not each.daemon}
        has_threads = len(ours | {threading.current_thread()}) > 1
        own_tag, self._tag = self._tag, self._common_tag
        try:
            greetings = self._gather(_GREETING.pack(*self._name, has_threads))
        finally:
            self._tag = own_tag
        users: dict[str, list[int]] = {}
        for rank, (opener, number, theirs) in enumerate(_GREETING.iter_unpack(greetings)):
            users.setdefault(f"{OPENERS[opener]} number {number + 1}", []).append(rank)
            has_threads |= theirs
        if len(users) > 1:
            uses = ", ".join(f"{name} on {name_ranks(ranks)}" for name, ranks in users.items())
            mismatch = f"ranks disagree on the group: {uses}; all must make theirs in one order"
            if not has_threads:
                raise PeerError(mismatch)
            self._shared.doubt = mismatch  # threads may begin with their groups in any order

    def _gather(self, message: bytes) -> bytearray:
        """Not gloo's all-gather: that has no tag, and takes a round for each rank."""
        if self.size <= relay.FAN_OUT:
            return super().gather(message)
        self._check_usable()
        relayed = relay.Relay(self.rank, self.size, message)
        rounds = relayed.rounds()
        try:
            for sends, receives in rounds:
                self.swap(sends, receives)
                if (lost := relayed.reported_lost(receives)) is not None:
                    raise self._break([lost], "as another rank reports", None)
        except PeerError:
            # Most ranks never talk to the lost one, and would wait for this one until the timeout.
            relayed.lost = self._lost[0]
            for sends, receives in rounds:
                with contextlib.suppress(PeerError):
                    self._abandoned.append(self._post(sends, receives, {}))
            raise
        return relayed.joined()
