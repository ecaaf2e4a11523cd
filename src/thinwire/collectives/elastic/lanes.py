"""Frames of any length between two workers, over gloo, without filling the link's queues.

A frame travels in pieces, and gloo holds each back until its receive is posted. So the receiver
decides how much is in flight, and keeps that to what delays a heartbeat by little.
"""

import contextlib
import queue
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from thinwire._kernels.dtypes import BYTE, Array

_LENGTH = struct.Struct("<Q")  # of a frame, with these bytes
_PIECE = 1 << 16
_FEWEST_PIECES, _MOST_PIECES = 2, 256  # in flight
_QUEUEING = 0.3  # seconds by which a piece may be later than the quickest was
# An idle lane sends a sign of life each second, so a longer silence means that it is cut.
_IDLE, SILENCE = 1.0, timedelta(seconds=20)
_UNUSED_TAG = 1 << 20


def framed(*parts: Any) -> Array:
    """The parts' bytes as one frame, which may be sent on several lanes."""
    arrays = [np.frombuffer(each, BYTE) for each in parts]
    length = _LENGTH.pack(_LENGTH.size + sum(map(len, arrays)))
    return np.concatenate([np.frombuffer(length, BYTE), *arrays])


class Lane:
    """Its own threads call `deliver` with each frame in turn, and with None once it is broken."""

    def __init__(
        self, group: Any, peer: int, tag: int, deliver: Callable[[Array | None], None]
    ) -> None:
        self._group, self._route, self._deliver = group, (peer, tag), deliver
        self._outbox: queue.SimpleQueue[Array | None] = queue.SimpleQueue()
        self._window, self._quickest = _FEWEST_PIECES, np.inf
        self.arrived = 0  # bytes of an unfinished frame
        self.threads = [
            threading.Thread(target=self._run, args=[loop], name="thinwire-lane", daemon=True)
            for loop in (self._send_all, self._receive_all)
        ]

    def send(self, frame: Array | None) -> None:
        """It never waits. None is the last."""
        self._outbox.put(frame)

    def _run(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except RuntimeError:
            self._deliver(None)

    def _send_all(self) -> None:
        while (frame := self._next_frame()) is not None:
            posted: deque[Any] = deque()
            for piece in torch.from_numpy(frame).split(_PIECE):
                posted.append(self._group.send([piece], *self._route))
                if len(posted) > _MOST_PIECES:
                    posted.popleft().wait(SILENCE)
            for each in posted:
                each.wait(SILENCE)

    def _next_frame(self) -> Array | None:
        try:
            return self._outbox.get(timeout=_IDLE)
        except queue.Empty:
            return framed()

    def _receive_all(self) -> None:
        posted: deque[tuple[Array, Any, float]] = deque()

        def next_piece() -> tuple[Array, float]:
            while len(posted) < self._window:
                buffer = np.empty(_PIECE, BYTE)
                work = self._group.recv([torch.from_numpy(buffer)], *self._route)
                posted.append((buffer, work, time.monotonic()))
            buffer, work, asked = posted.popleft()
            work.wait(SILENCE)
            return buffer, asked

        while True:
            piece, began = next_piece()[0], time.monotonic()
            frame = np.empty(_LENGTH.unpack_from(piece.data)[0], BYTE)
            for at in range(0, len(frame), _PIECE):
                if at:
                    self.arrived = at
                    piece, asked = next_piece()
                    self._adapt(time.monotonic() - max(asked, began), was_held_back=asked >= began)
                frame[at : at + _PIECE] = piece[: len(frame) - at]
            self.arrived = 0
            if len(frame) > _LENGTH.size:
                self._deliver(frame[_LENGTH.size :])
            del frame

    def _adapt(self, delay: float, was_held_back: bool) -> None:
        """Only a piece that was held back shows the round trip, and a need for more in flight."""
        if was_held_back:
            self._quickest = min(self._quickest, delay)
        if delay > self._quickest + _QUEUEING:
            self._window = max(self._window - 1, _FEWEST_PIECES)
        elif was_held_back:
            self._window = min(self._window + 1, _MOST_PIECES)


def cut(group: Any, peers: Iterable[int]) -> None:
    """End all waits on `group`. Gloo has no call for that, but does so when one wait times out."""
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
