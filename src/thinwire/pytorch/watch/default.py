"""The default: each tensor gets the cheapest code that leaves it little noise.

A look tries the codes on the sample, so a tensor is never put at risk to learn what it can bear.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thinwire._kernels.devices import device_of
from thinwire._kernels.dtypes import BFLOAT16, Array
from thinwire.arrays.interop import as_buffer, as_tensor
from thinwire.codecs.minifloat import Minifloat
from thinwire.codecs.recipe import Policy, Recipe
from thinwire.codecs.rotated import Masked
from thinwire.collectives.engine import Engine
from thinwire.pytorch.report import Report
from thinwire.pytorch.watch.accumulation import Accumulation
from thinwire.pytorch.watch.base import Evidence, Watch
from thinwire.pytorch.watch.optimizer_kinds import BY_ENTRY, OTHERWISE, UNSEEN, OptimizerKinds
from thinwire.pytorch.watch.records import restored, saved

# Each code, cheapest first, with its squared error on normal values, relative to their variance.
_LADDER = {
    Masked(3): 0.0355,
    Masked(4): 0.0097,
    Masked(5): 0.0026,
    Masked(6): 0.0007,
    Minifloat(8): 0.0056,
    Masked(8): 0.00006,
    Minifloat(16): 3.5e-7,
}
_CODES, _ERRORS = tuple(_LADDER), np.array([*_LADDER.values()])
_SAFEST = len(_CODES) - 1
_PER_BIT = 3.6  # a bit divides a rotated code's squared error by at least this, on average

# The most noise that a tensor may have under the first code that it is offered, and under others.
# One that fails the first has entries of very unequal sizes, and a mean hides how the least fare.
_USUAL_LIMIT, _STRICT_LIMIT = 0.11, 0.05
# No entry's squared error may be this many times its own square, as it may be the one feature
# that matters. The quick mean varies more by chance.
_DROWNED = np.array([[3], [100]])
# Of those two limits, for going down, so that tensors near one do not go to and fro.
_MARGINS = np.array([[0.85], [0.5]])
_FEWEST_LOOKS = 4
# Muon lifts weak directions to full size, and their noise with them, which no entry shows.
_BITS_FOR_DIRECTIONS = 3
# A tensor's noise counts however few values it has, so the smallest get more bits at little cost.
_SMALLEST_SHARE, _BITS_FOR_SMALLEST = 1 / 32, 2  # of all values, together
# The noise grows with the number of exchanges that are added up. Each of these costs one bit.
_ACCUMULATED = 4 ** np.arange(8)
_KINDS = np.array([[BY_ENTRY], [OTHERWISE]])
_PATIENCE = 100  # steps without accumulation until its bits are taken back


@dataclass
class _Choices:
    codes: Array = field(metadata={"most": _SAFEST})  # each tensor's place on the ladder
    next_codes: Array = field(metadata={"most": _SAFEST})
    kinds: Array = field(metadata={"most": OTHERWISE})  # of the optimizers that any rank has seen
    accumulation_bits: int = field(default=0, metadata={"most": len(_ACCUMULATED)})
    accumulates_until: int = 0


@dataclass
class _Unreported:
    """What this rank has seen of the script. Nothing follows from it until all have reported."""

    kinds: Array = field(metadata={"most": OTHERWISE})
    earlier_exchanges: int
    most_exchanges: int


def cheapest_codec(quantisations: int) -> Masked:
    """The least that a tensor gets. Noise adds up each time that it is quantised."""
    return Masked(3 if quantisations < 2 else 4)


def _are_smallest(sizes: Array) -> Array:
    """Tensors of one size go together, so that equal layers are treated alike."""
    ordered = np.sort(sizes)
    in_no_larger = ordered.cumsum()[ordered.searchsorted(sizes, "right") - 1]
    return (sizes > 0) & (in_no_larger <= _SMALLEST_SHARE * sizes.sum())


class DefaultWatch(Watch):
    # The exact mean, each rank's own values, and the errors of the two kinds of code.
    rows = 4
    first_look, pace, longest_gap = 0, 8, 30

    def __init__(
        self,
        parameters: Sequence[Tensor],
        shapes: Sequence[tuple[int, ...]],
        engine: Engine,
        place: torch.device,
        quantisations: int,
        resends_sums: bool,
    ) -> None:
        """`resends_sums` says that an exchange carries all that the gradients have accumulated."""
        self._ranks, self._quantisations = engine.placement()["world size"], quantisations
        self._cheapest = _CODES.index(cheapest_codec(quantisations))
        self._tried = _CODES[self._cheapest], Minifloat(8)
        self._optimizers, self._habits = (
            OptimizerKinds(parameters),
            Report(engine, len(_ACCUMULATED) + 2 * len(shapes)),
        )
        # Only compressed tensors count. A lone scalar is often unused, or never cleared.
        compressed = [each for each, shape in zip(parameters, shapes, strict=True) if all(shape)]
        self._accumulation = Accumulation(compressed if resends_sums else [], place)
        self._device = device_of(as_buffer(torch.empty(0, device=place)))
        # FSDP lists frozen parameters too, as they may be thawed.
        sizes = np.multiply([*map(math.prod, shapes)], [each.requires_grad for each in parameters])
        self._least_gains = _PER_BIT ** (_BITS_FOR_SMALLEST * _are_smallest(sizes))
        safest = np.full(len(shapes), _SAFEST)
        self._choices = _Choices(safest, safest, np.full(len(shapes), UNSEEN))
        super().__init__(shapes, engine, place)
        self._follow_choices()

    def noise(self) -> Array:
        exact, gains = self._evidence.powers[0, 0], self._dilution()[self._sample.tensors]
        in_use, places = np.unique(self._choices.codes, return_inverse=True)
        noises = [self._noise_of(exact, self._errors(code, gains)[0]) for code in in_use]
        return np.choose(places, noises)

    def end_step(self) -> None:
        self._accumulation.count_exchange()
        if self._reports_now:
            self._habits.send(self._flags())
            self._accumulation.most = 0
        super().end_step()

    def _flags(self) -> Tensor:
        """Which counts of exchanges were reached, and which kinds of optimizer were seen."""
        seen = self._optimizers.kinds >= _KINDS
        needed, most = np.append(_ACCUMULATED, np.where(seen, 0, math.inf)), self._accumulation.most
        if not isinstance(most, Tensor):
            return as_tensor(self._device.put((needed <= most).astype(BFLOAT16)))
        # The host never sees a count that is on a GPU, so the comparison happens there.
        flags = as_tensor(self._device.put(needed))
        return flags <= most.to(flags.device)

    def _seen(self, tiles: Tensor, seed: int) -> list[Tensor]:
        sample = self._sample
        own = sample.entries(tiles)
        rotated, floats = (sample.squared_errors(each, tiles, seed) for each in self._tried)
        # A mask holds only where all ranks have a zero. Elsewhere its tile's noise shows.
        usual = sample.for_entries(rotated.sum(1) / tiles.count_nonzero(1).clamp(min=1))
        return [
            own,
            own * own,
            usual.where(own == 0, sample.entries(rotated)),
            sample.entries(floats),
        ]

    def _powers(self, seen: Array) -> Array:
        seen[0] **= 2
        seen[2] *= seen[1] > 0
        return seen

    def _read(self) -> bool:
        has_news = super()._read()
        if (flags := self._habits.read()) is not None:
            has_news |= self._learn_habits(flags > 0)
        if has_news:
            self._choices.next_codes = self._choose()
        return has_news

    def _learn_habits(self, flags: Array) -> bool:
        """From the flags that any rank has set. Say whether they are new."""
        choices, now = self._choices, self._evidence.next_reading
        reached, seen = flags[: len(_ACCUMULATED)], flags[len(_ACCUMULATED) :]
        bits, old_bits = int(reached.sum()), choices.accumulation_bits
        if bits >= old_bits or now >= choices.accumulates_until:
            choices.accumulation_bits, choices.accumulates_until = bits, now + _PATIENCE + 4**bits
        old_kinds = choices.kinds
        choices.kinds = np.maximum(old_kinds, seen.reshape(2, -1).sum(0))
        return choices.accumulation_bits != old_bits or bool((old_kinds != choices.kinds).any())

    def _dilution(self) -> Array:
        """For each tensor, the squared error of the ranks' mean over that of one rank's values."""
        exact, own = map(self._sample.sums, self._evidence.powers[0, :2])
        kept = exact / np.maximum(own, 1e-30)
        # The first errors average out over two senders or more, unless their values are nearly
        # equal, as they share a rotation. Later ones are the mean's.
        first = np.maximum(1 / self._ranks, np.maximum(kept / 2, np.minimum(kept, 1) ** 8))
        return first + kept * (self._quantisations - 1)

    def _errors(self, code: int, gains: Array) -> Array:
        """Each entry's squared errors under a code of the ladder, times its gain."""
        _, own, rotated, floats = self._evidence.powers.swapaxes(0, 1)
        if isinstance(_CODES[code], Masked):
            return rotated * (gains * (_ERRORS[code] / _ERRORS[self._cheapest]))
        return gains * (floats if _CODES[code] in self._tried else own * float(_ERRORS[code]))

    def _choose(self) -> Array:
        choices, sample = self._choices, self._sample
        extra_bits = choices.accumulation_bits + _BITS_FOR_DIRECTIONS * (choices.kinds != BY_ENTRY)
        gains = _PER_BIT**extra_bits
        offered = _ERRORS[:, None] * gains <= _ERRORS[self._cheapest]
        limits = np.where(offered.cumsum(0) == 1, _USUAL_LIMIT, _STRICT_LIMIT)
        offered &= _ERRORS[:, None] * self._least_gains <= _ERRORS[self._cheapest]
        offered &= self._evidence.looks >= _FEWEST_LOOKS
        chosen, exact = np.full(len(gains), _SAFEST), self._evidence.powers[:, 0]
        entry_gains = (gains * self._dilution())[sample.tensors]
        for code in range(_SAFEST):
            if (undecided := offered[code] & (chosen == _SAFEST)).any():
                errors = self._errors(code, entry_gains)
                margin, entry_margin = np.where(code < choices.codes, _MARGINS, 1)
                drowned = errors > _DROWNED * entry_margin[sample.tensors] * exact
                is_quiet = self._noise_of(exact[0], errors[0]) <= margin * limits[code]
                chosen[undecided & is_quiet & (sample.sums(drowned.any(0)) == 0)] = code
        return chosen

    def _act(self) -> None:
        if (self._choices.codes != self._choices.next_codes).any():
            self._choices.codes = self._choices.next_codes
            self._follow_choices()

    def _follow_choices(self) -> None:
        codecs = tuple(_CODES[code] for code in self._choices.codes)
        self.policy = Policy(Recipe(_CODES[_SAFEST]), Masked.plain_below, codecs)

    def _shared_records(self) -> dict[str, Any]:
        return super()._shared_records() | {"choices": self._choices}

    def _unreported(self) -> _Unreported:
        counts = self._accumulation.earlier, self._accumulation.most
        return _Unreported(self._optimizers.kinds, *map(int, counts))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"unreported": saved(self._unreported())}

    def _load(self, state: Mapping[str, Any], evidence: Evidence) -> None:
        choices = restored(self._choices, state.get("choices"))
        own = restored(self._unreported(), state.get("unreported"))
        super()._load(state, evidence)
        self._habits.read()
        for codes in choices.codes, choices.next_codes:  # the world may have grown
            codes.clip(self._cheapest, out=codes)
        self._choices = choices
        self._follow_choices()
        self._optimizers.resume(own.kinds)
        self._accumulation.earlier = own.earlier_exchanges
        self._accumulation.most = own.most_exchanges
