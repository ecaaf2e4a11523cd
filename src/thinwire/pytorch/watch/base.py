"""What the default and a named codec both measure: each tensor's noise, as an optimizer sees it.

Adam and its kin divide each entry by its own size. So an entry's noise is e / (e + v), with e and
v the running means of its squared error and of its squared exact value. A tensor's noise is the
mean of that over a sample of entries.

On some steps, the ranks *look* at the sample and average what they see. All that they remember
comes from such means, so they decide alike and any rank's checkpoint serves all.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from thinwire._kernels.dtypes import Array
from thinwire.codecs.plan import Placed
from thinwire.collectives.engine import Engine
from thinwire.pytorch.report import Report
from thinwire.pytorch.watch.records import restored, saved
from thinwire.pytorch.watch.sample import Sample

# Steps from a report until it is read. A GPU has then finished it, or has more work queued.
_LAG = 2
# Of the running means, per look: a steady one, and a quick one that shows entries that shrink.
_DECAYS = np.array([0.93, 0.5], np.float32)[:, None, None]
_LARGEST = 2.0**110  # of those means, which are kept in float32


@dataclass
class Evidence:
    # For each decay, running means of squares: of the exact values, and of a subclass's errors.
    powers: Array = field(metadata={"most": _LARGEST})
    looks: Array  # in which each tensor was finite and not all zeros
    age: int = 0  # in steps
    next_report: int = 0
    next_look: int = 0
    next_reading: int = 0


class Watch(ABC):
    rows: ClassVar[int]  # of `Evidence.powers`
    # From `first_look` on, looks are the watch's age over `pace` apart, up to `longest_gap`.
    first_look: ClassVar[int]
    pace: ClassVar[int]
    longest_gap: ClassVar[int]
    needs_means: ClassVar[bool] = False

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], engine: Engine, place: torch.device
    ) -> None:
        """`shapes` are as for `Sample`."""
        self._engine, self._sample = engine, Sample(shapes, place)
        self._look = Report(engine, self.rows * len(self._sample.tensors))
        powers = np.zeros((len(_DECAYS), self.rows, len(self._sample.tensors)), np.float32)
        self._evidence = Evidence(
            powers, np.zeros(len(shapes), np.int64), next_look=self.first_look
        )
        self._fresh = self.state_dict()
        self._tiles: Tensor | None = None  # this rank's, during a look

    @property
    def age(self) -> int:
        return self._evidence.age

    @property
    def is_looking(self) -> bool:
        return self._tiles is not None

    @property
    def _reports_now(self) -> bool:
        return self.age >= self._evidence.next_report

    @abstractmethod
    def noise(self) -> Array:
        """Each tensor's, or NaN if it has not been measured."""

    def begin_step(self) -> None:
        if self.age == self._evidence.next_reading:
            self._read()
            self._act()
        is_due = self._reports_now and self.age >= self._evidence.next_look
        self._tiles = self._sample.blank_tiles(0) if is_due and len(self._sample.tensors) else None

    def see(self, flat: Tensor, placed: Sequence[Placed]) -> None:
        """While `is_looking`, show the watch this rank's gradients before their exchange."""
        assert self._tiles is not None
        self._sample.take(flat, placed, self._tiles)

    def see_mean(self, flat: Tensor, placed: Sequence[Placed]) -> None:  # noqa: B027
        """As `see`, after the exchange, for a watch that `needs_means`. The ranks' mean counts."""

    def end_step(self) -> None:
        """Start the watch's own messages, once all gradients have been seen."""
        evidence, age = self._evidence, self.age
        if self._tiles is not None:
            self._look.send(torch.cat(self._seen(self._tiles, self._engine.seed)))
            self._tiles = None
            evidence.next_look = age + min(_LAG + age // self.pace, self.longest_gap)
        if self._reports_now:
            # Uneven gaps, so that no cycle of tasks or of micro-batches is always met at one point.
            gap = _LAG + min(age // self.pace, 1 + zlib.crc32(b"%d" % age) % 3)
            evidence.next_report, evidence.next_reading = age + gap, age + _LAG
        evidence.age += 1

    @abstractmethod
    def _seen(self, tiles: Tensor, seed: int) -> list[Tensor]:
        """This rank's part in a look: `rows` numbers per entry."""

    @abstractmethod
    def _powers(self, seen: Array) -> Array:
        """A look's squares, from all ranks' mean of `_seen`."""

    @abstractmethod
    def _act(self) -> None:
        """Do what the evidence calls for, at a step that all ranks share."""

    def _read(self) -> bool:
        """Take in what has been reported; say if there was any. Doing so early changes nothing."""
        if (seen := self._look.read()) is None:
            return False
        evidence, tensors = self._evidence, self._sample.tensors
        with np.errstate(all="ignore"):
            powers = self._powers(seen.astype(np.float64).reshape(self.rows, -1))
            # A typical entry counts alike in each look, whatever the loss scale or the stage of
            # training. A few entries that have grown then outweigh their past, as they do in Adam.
            is_used = powers[0] > 0
            logs = np.log(powers[0], out=np.zeros(len(tensors)), where=is_used)
            typical = np.exp(self._sample.sums(logs) / self._sample.sums(is_used))
            usable = np.isfinite(typical + self._sample.sums(powers.sum(0)))
            news = np.minimum(powers / typical[tensors], _LARGEST).astype(np.float32)
            updated = np.minimum(_DECAYS * evidence.powers + news, _LARGEST)
        np.copyto(evidence.powers, updated, where=usable[tensors])
        evidence.looks += usable
        return True

    def _noise_of(self, exact: Array, errors: Array) -> Array:
        """Each tensor's noise, from its entries' running means."""
        both = errors + exact
        with np.errstate(invalid="ignore"):
            shares = np.where(both > 0, errors / both, 0)
            return self._sample.sums(shares) / self._sample.sums(both > 0)

    def _shared_records(self) -> dict[str, Any]:
        return {"evidence": self._evidence}

    def checksum(self) -> int:
        """Of all that must be the same on every rank."""
        self._read()
        fields = [
            each for record in self._shared_records().values() for each in vars(record).values()
        ]
        return zlib.crc32(b"".join(np.asarray(each).tobytes() for each in fields))

    def state_dict(self) -> dict[str, Any]:
        self._read()
        return {name: saved(record) for name, record in self._shared_records().items()}

    def load_state_dict(self, state: Any) -> None:
        """Without a `state`, start afresh. A malformed one raises, and changes nothing."""
        state = self._fresh if state is None else state
        if not isinstance(state, Mapping):
            raise ValueError("the watch in the hook's state is malformed")
        self._load(state, restored(self._evidence, state.get("evidence")))

    def _load(self, state: Mapping[str, Any], evidence: Evidence) -> None:
        self._look.read()
        self._evidence = evidence
