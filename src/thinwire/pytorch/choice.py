"""Which codec each tensor travels in: a named one, or what the default or "auto" says."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from thinwire._kernels.layout import row_length, segment_table
from thinwire.arrays.interop import as_dtype
from thinwire.codecs.base import Codec
from thinwire.codecs.recipe import UNCOMPRESSED, Policy
from thinwire.codecs.stateful import Stateful, recipe_of
from thinwire.codecs.trickle import Trickle
from thinwire.codecs.wrappers import CodecLike, codec_or_mode
from thinwire.collectives.engine import Engine
from thinwire.pytorch.auto import Auto, read_choices
from thinwire.pytorch.watch.base import Watch
from thinwire.pytorch.watch.default import DefaultWatch, cheapest_codec
from thinwire.pytorch.watch.named import NamedWatch

# "auto" times the default only from this step on, when it has come down from its first 16 bits.
_SETTLING_STEPS = 12
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # FSDP may hold others


class CodecChoice:
    """Until `connect`, nothing travels."""

    def __init__(self, codec: CodecLike | None, parameters: Mapping[str, torch.Tensor]) -> None:
        self.asked, self._parameters = codec_or_mode(codec), parameters
        first = cheapest_codec(0) if isinstance(self.asked, str) else self.asked
        self.recipe = UNCOMPRESSED.recipe if isinstance(first, Trickle) else recipe_of(first)
        self.applies_momentum = isinstance(self.asked, Stateful) and self.asked.applies_momentum
        self._fixed_policy = Policy(self.recipe, self.recipe.codec.plain_below)
        self.watch: Watch | None = None
        self.auto: Auto | None = None
        self._compressed: dict[int, torch.Tensor] = {}

    def connect(
        self,
        engine: Engine,
        place: torch.device,
        quantisations: int,
        resends_sums: bool,
        sparse: Collection[int] = (),
    ) -> None:
        """`resends_sums` is as for `DefaultWatch`. `sparse` tensors go another way."""
        if self.asked == "auto":
            self.auto = Auto([each.transport for each in engine.groups], place)
        if not quantisations or self.recipe == UNCOMPRESSED.recipe:
            return
        parameters, shapes = [*self._parameters.values()], []
        for index, each in enumerate(parameters):
            shape = (*each.shape, 2) if each.is_complex() else (*each.shape,)
            size = math.prod(shape) * (index not in sparse and each.dtype.to_real() in _FLOATS)
            if size >= self.recipe.codec.plain_below:
                self._compressed[index] = each
            shapes.append(shape if size >= Codec.plain_below else (0,))
        if isinstance(self.asked, str):
            self.watch = DefaultWatch(
                parameters, shapes, engine, place, quantisations, resends_sums
            )
        elif not self.applies_momentum:  # with which the result is no gradient
            self.watch = NamedWatch([*self._parameters], shapes, engine, place, str(self.asked))

    @property
    def compresses(self) -> bool:
        """The watch rests while "auto" says no."""
        return not self.auto or self.auto.compresses

    @property
    def policy(self) -> Policy:
        if not self.compresses:
            return UNCOMPRESSED
        return self.watch.policy if isinstance(self.watch, DefaultWatch) else self._fixed_policy

    @property
    def looking(self) -> Watch | None:
        """The watch, in a step in which it must be shown the gradients and their means."""
        return self.watch if self.watch and self.watch.is_looking else None

    def begin_step(self) -> None:
        if self.auto:
            self.auto.begin_step()
        if self.watch and self.compresses:
            self.watch.begin_step()

    def before_finish(self) -> None:
        if self.watch and self.compresses:
            self.watch.end_step()

    def after_finish(self, steps: int, plain_bytes: int) -> None:
        """For a step whose exchange crossed all links."""
        is_settling = self.watch and self.compresses and self.watch.age < _SETTLING_STEPS
        if self.auto and not is_settling:
            self.auto.end_step(steps, plain_bytes)

    def commonest_codec(self) -> Codec | Stateful | Trickle:
        if not isinstance(self.asked, str):
            return self.asked
        counts = Counter({self.policy.recipe.codec: 0})
        for index, codec in enumerate(self.policy.codecs):
            if index in self._compressed and self._compressed[index].requires_grad:
                counts[codec] += self._compressed[index].numel()
        return max(counts, key=counts.__getitem__)

    def tensor_stats(self) -> dict[str, dict[str, Any]]:
        """Frozen parameters, which FSDP lists in case they are thawed, are left out."""
        count, stats = len(self._parameters), {}
        noises = self.watch.noise() if self.watch else np.full(count, np.nan)
        codecs = self.policy.codecs_of(range(count))
        for index, (name, parameter) in enumerate(self._parameters.items()):
            if not parameter.requires_grad:
                continue
            dtype, codec, size = parameter.dtype.to_real(), codecs[index], parameter.numel()
            stats[name] = {"codec": "none", "bits": 8.0 * dtype.itemsize, "noise": 0.0}
            if index in self._compressed and self.compresses:
                row = row_length(tuple(parameter.shape)) * codec.needs_row_mask
                [nbytes] = codec.sizes(segment_table([(0, size, 0, 0, size, row)]), as_dtype(dtype))
                stats[name] = {
                    "codec": str(codec if isinstance(self.asked, str) else self.asked),
                    "bits": 8 * int(nbytes) / size,
                    "noise": None if np.isnan(noises[index]) else float(noises[index]),
                }
        return stats

    def timed_choices(self) -> list[list[Any]]:
        return [list(each) for each in self.auto.choices] if self.auto else []

    def state_dict(self) -> dict[str, Any]:
        return {"auto": self.timed_choices(), "watch": self.watch and self.watch.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A malformed state raises, and changes nothing. Without a watch's, that starts afresh."""
        choices = read_choices(state.get("auto"))
        if self.watch:
            self.watch.load_state_dict(state.get("watch"))
        if self.auto:
            self.auto.resume(choices)
