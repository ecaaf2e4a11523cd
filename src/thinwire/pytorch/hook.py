"""What `register` returns: a model's compressed means, with their statistics and checkpoints."""

import json
import math
import struct
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from thinwire._kernels.dtypes import DType
from thinwire._kernels.layout import row_length, segment_table
from thinwire.arrays.interop import as_dtype, as_tensor
from thinwire.codecs import parse, weight_decay
from thinwire.codecs.base import Codec
from thinwire.codecs.factors import Factors
from thinwire.codecs.parse import CodecLike
from thinwire.codecs.policy import SMALL, TINY, UNCOMPRESSED, Policy, cheapest_codec
from thinwire.codecs.recipe import Step
from thinwire.codecs.state import State
from thinwire.codecs.stateful import Stateful, recipe_of
from thinwire.collectives.agreement import swap_json
from thinwire.collectives.boxes import Ring
from thinwire.collectives.group import Group
from thinwire.collectives.pipeline import Pipeline
from thinwire.collectives.transport import Transport
from thinwire.errors import PeerError
from thinwire.pytorch.auto import Auto, Choice
from thinwire.pytorch.streams import OneStream
from thinwire.pytorch.training import Training
from thinwire.pytorch.watch.base import Watch
from thinwire.pytorch.watch.default import DefaultWatch
from thinwire.pytorch.watch.named import NamedWatch

_STATE_VERSION = 1
_START = struct.Struct("<QI")  # a rank's steps, and a checksum of what it has learned
# "auto" times the default only from this step on, when it has come down from its first 16 bits.
_SETTLING_STEPS = 12
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # FSDP may hold others


class Hook:
    """The compression of one model's gradients."""

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        codec: CodecLike | None,
        scaler: Any,
        optimizer: Any,
        others: Sequence[torch.Tensor] = (),
    ) -> None:
        """`others` are parameters that are not expected in an exchange, but may turn up in one."""
        self._asked = parse.codec_or_mode(codec)
        self._parameters = [*parameters.values(), *others]
        self._shapes: list[Any] = [
            [name, list(tensor.shape)] for name, tensor in parameters.items()
        ]
        self._watch: Watch | None = None
        self._sent_as_they_are: Collection[int] = range(len(parameters))
        self._auto: Auto | None = None
        self._transports: Sequence[Transport] = ()
        self._has_begun = self._has_new_plans = False
        self._recipe = recipe_of(cheapest_codec(0) if isinstance(self._asked, str) else self._asked)
        self._fixed_policy = Policy(self._recipe, SMALL)
        self._training: Training | None = None
        self._one_stream, self._ring = OneStream(), Ring()
        self._follow(scaler, optimizer)
        self._rank = 0
        self._machines: tuple[int, ...] = (0,)
        self._state, self._pipeline = State(), Pipeline()
        self._steps = self._bytes_sent = self._bytes_plain = self._plain_before = 0

    @property
    def codec(self) -> Codec | Stateful:
        """The codec that was named, or else the one that most values travel in now."""
        if not isinstance(self._asked, str):
            return self._asked
        counts = Counter({self._policy.recipe.codec: 0})
        for index, codec in enumerate(self._policy.codecs):
            if index not in self._sent_as_they_are and self._parameters[index].requires_grad:
                counts[codec] += self._parameters[index].numel()
        return max(counts, key=counts.__getitem__)

    def stats(self) -> dict[str, Any]:
        """This rank's totals.

        `bytes_plain` is what a plain all-reduce would have sent, and `bytes_saved` that less
        `bytes_sent`. Bytes that stay inside a machine count only if there is no other machine.
        `steps` counts exchanges, and is the one figure that goes on from a loaded state, as do
        the `choices` of "auto": the step and codec of each, and the link's speed that led to it.
        `tensors` has each parameter's present `codec`, `bits` per value and measured `noise`.
        """
        choices = [
            {
                "step": step,
                "codec": "default" if compresses else "none",
                "link_mbit": speed * 8e-6,
            }
            for step, compresses, speed in (self._auto.choices if self._auto else [])
        ]
        bytes_sent = self._bytes_sent + (self._watch.bytes_sent if self._watch else 0)
        return {
            "codec": str(self.codec),
            "steps": self._steps,
            "bytes_sent": bytes_sent,
            "bytes_plain": self._bytes_plain,
            "bytes_saved": self._bytes_plain - bytes_sent,
            "coding_seconds": self._pipeline.coding_seconds,
            "waiting_seconds": self._pipeline.waiting_seconds,
            "choices": choices,
            "tensors": self._tensor_stats(),
        }

    def _tensor_stats(self) -> dict[str, dict[str, Any]]:
        noises = self._watch.noise() if self._watch else np.full(len(self._shapes), np.nan)
        codecs, stats = self._policy.codecs_of(range(len(self._shapes))), {}
        for index, (name, shape) in enumerate(self._shapes):
            dtype = self._parameters[index].dtype.to_real()
            if index in self._sent_as_they_are or self._policy is UNCOMPRESSED:
                stats[name] = {"codec": "none", "bits": 8.0 * dtype.itemsize, "noise": 0.0}
            else:
                stats[name] = {
                    "codec": str(codecs[index] if isinstance(self._asked, str) else self._asked),
                    "bits": _bits_per_value(codecs[index], shape, as_dtype(dtype)),
                    "noise": None if np.isnan(noises[index]) else float(noises[index]),
                }
        return stats

    def state_dict(self) -> dict[str, Any]:
        """What a run needs to continue bit for bit; it loads with `weights_only=True`.

        With a stateless codec, any rank's state serves all ranks, at any world size. With
        feedback or momentum each rank saves and loads its own.
        """
        with self._one_stream.again():
            if self._training:
                self._training.settle()
            carried = self._state.save()
            watch = self._watch.state_dict() if self._watch else None
        for entries in carried.values():
            for entry in entries:
                entry["values"] = as_tensor(entry["values"])
        progress = {"steps": self._steps, "has carried": bool(carried), "carried": carried}
        learned = {"choices": self._choices(), "watch": watch}
        return {**self._identity(), **self._placement(), **progress, **learned}

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Continue from `state_dict`; call it on every rank.

        Residuals and momentum from another rank or world are refused, or with `strict=False`
        replaced by zeros, as at the start of training.
        """
        identity, placement = self._identity(), self._placement()
        keys = [*identity, *placement, "steps", "carried", "choices"]
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError("this is not a hook's state_dict: it has no version")
        for key in keys:
            if key not in state:
                raise ValueError(f"the hook's state lacks {key!r}")
            if key in identity and repr(state[key]) != repr(identity[key]):
                raise ValueError(_mismatch(key, state[key], identity[key]))
        if type(state["steps"]) is not int or state["steps"] < 0:
            raise ValueError(f"the hook's state has {state['steps']!r} steps")
        carried, choices = State.load(state["carried"]), _read_choices(state["choices"])
        # Loaders that fill in a template find no place for them in a new hook's state.
        if strict and state.get("has carried") is True and not state["carried"] and not self._steps:
            raise ValueError(
                "the state has lost its residuals and momentum, as happens in "
                "torch.distributed.checkpoint; save each rank's with torch.save"
            )
        for key, here in placement.items():
            if state["carried"] and repr(state[key]) != repr(here):
                if strict:
                    raise ValueError(
                        f"{_mismatch(key, state[key], here)}; with {self.codec} each rank must "
                        "load its own state, or pass strict=False to restart residuals from zero"
                    )
                shared = state["carried"].keys() & {weight_decay.ROLE}
                carried = State.load({role: state["carried"][role] for role in shared})
        if self._watch:  # it starts afresh from a state that has none
            self._watch.load_state_dict(state.get("watch"))
        self._state, self._steps = carried, state["steps"]
        if self._auto:
            self._auto.resume(choices)

    def _connect(
        self,
        groups: Sequence[Group],
        quantisations: int,
        device: torch.device,
        resends_sums: bool,
        sparse: Collection[int] = (),
    ) -> None:
        """Learn which links gradients cross, and how often they are quantised on their way.

        `resends_sums` is as for `DefaultWatch`, and `sparse` lists tensors that go another way.
        """
        self._transports = [group.transport for group in groups]
        if self._asked == "auto":
            self._auto = Auto(self._transports, device)
        if not quantisations or self._recipe == UNCOMPRESSED.recipe:
            return
        parameters = self._parameters[: len(self._shapes)]
        shapes = [(*each.shape, 2) if each.is_complex() else (*each.shape,) for each in parameters]
        sizes = [
            0
            if index in sparse or parameters[index].dtype.to_real() not in _FLOATS
            else math.prod(shape)
            for index, shape in enumerate(shapes)
        ]
        least = TINY if isinstance(self._recipe.codec, Factors) else SMALL
        self._sent_as_they_are = {index for index, size in enumerate(sizes) if size < least}
        shapes = [
            shape if size >= SMALL else (0,) for shape, size in zip(shapes, sizes, strict=True)
        ]
        if isinstance(self._asked, str):
            self._watch = DefaultWatch(
                parameters, shapes, groups, device, quantisations, resends_sums
            )
        elif not self._recipe.momentum:  # with which the hook's result is no gradient
            names = [name for name, _ in self._shapes]
            self._watch = NamedWatch(names, shapes, groups, device, str(self._asked))

    @property
    def _watching(self) -> Watch | None:
        """The watch rests while "auto" does not compress."""
        return None if self._auto and not self._auto.compresses else self._watch

    @property
    def _policy(self) -> Policy:
        if self._auto and not self._auto.compresses:
            return UNCOMPRESSED
        return self._watch.policy if isinstance(self._watch, DefaultWatch) else self._fixed_policy

    @property
    def _wanting_means(self) -> NamedWatch | None:
        watch = self._watch
        return watch if isinstance(watch, NamedWatch) and watch.is_looking else None

    def _follow(self, scaler: Any, optimizer: Any) -> None:
        """Take each step's settings from these. Trainers make new ones for a second run."""
        if self._training:
            with self._one_stream.again():
                self._training.settle()
        if isinstance(self._asked, Stateful):
            self._training = Training(
                self._asked, self._parameters, optimizer, scaler, self._one_stream
            )

    def _identity(self) -> dict[str, Any]:
        return {"version": _STATE_VERSION, "codec": str(self._asked), "parameters": self._shapes}

    def _placement(self) -> dict[str, Any]:
        machines = list(self._machines)
        return {"world size": len(machines), "rank": self._rank, "machines": machines}

    def _learned(self) -> dict[str, Any]:
        """What decides the codec, and so must be the same on all ranks."""
        return {"choices": self._choices(), "checksum": self._watch and self._watch.checksum()}

    def _choices(self) -> list[list[Any]]:
        return [list(choice) for choice in self._auto.choices] if self._auto else []

    def _everyones(self, value: object) -> list[Any]:
        """The `value` of each rank that the hook exchanges with, as JSON gives it back."""
        values = [value]
        for transport in self._transports:
            values = [each for some in swap_json(transport, json.dumps(values)) for each in some]
        return values

    def _next_step(self) -> Step:
        if not self._has_begun:
            _check_same_start(self._transports, self._steps, self._learned())
            self._has_begun = True
        if self._auto:
            self._auto.begin_step()
        if watch := self._watching:
            watch.begin_step()
        return self._training.step(self._state) if self._training else Step(self._state)

    @property
    def _seed(self) -> int:
        return (((self._recipe.codec.seed or 0) << 32) + self._steps) % 2**64

    def _finish_step(self, crossed_all_links: bool = True) -> None:
        if watch := self._watching:
            watch.end_step(self._pipeline, self._seed)
        self._pipeline.finish()
        if self._has_new_plans:  # whose messages have other sizes
            self._ring.clear()
        self._has_new_plans = False
        if self._training:
            self._training.exchanged(self._state)
        else:
            self._state.finish_step()
        self._steps += 1
        if self._auto and crossed_all_links and not (watch and watch.age < _SETTLING_STEPS):
            self._auto.end_step(self._steps, self._bytes_plain - self._plain_before)
        self._plain_before = self._bytes_plain


class IdleHook(Hook):
    """Stands in where nothing is exchanged, so that a script also runs on its own."""

    def __init__(self, model: torch.nn.Module, codec: CodecLike | None, optimizer: Any) -> None:
        super().__init__(trainable(model), codec, False, optimizer)

    def _follow(self, scaler: Any, optimizer: Any) -> None:
        super()._follow(False, optimizer)
        if self._training and self._training.momentum:
            self._training.momentum.leave_to_optimizer()


def trainable(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters that get gradients, under names that `torch.compile` does not change."""
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())  # each rank has its own
    named = [(name, each) for name, each in model.named_parameters() if name not in ignored]
    return {name.replace("_orig_mod.", ""): each for name, each in named if each.requires_grad}


def _bits_per_value(codec: Codec, shape: list[int], dtype: DType) -> float:
    count, row = math.prod(shape), row_length(tuple(shape)) * codec.needs_row_mask
    return 8 * int(codec.sizes(segment_table([(0, count, 0, 0, count, row)]), dtype)[0]) / count


def _check_same_start(transports: Sequence[Transport], steps: int, learned: object) -> None:
    """Ranks that start with different codecs would abort or hang, not reach the check of seeds."""
    starts = _START.pack(steps % 2**64, zlib.crc32(repr(learned).encode()))
    for transport in transports:
        starts = bytes(transport.gather(starts))
    first, *others = _START.iter_unpack(starts)
    for rank, start in enumerate(others, 1):
        if start != first:
            subject = f"the step: {first[0]} on rank 0, {start[0]} on rank {rank}"
            if start[0] == first[0]:
                subject = "the codec, as their states are from different runs"
            raise PeerError(
                f"ranks disagree on {subject}; load the hook's state on all ranks or on none"
            )


def _read_choices(saved: Any) -> list[Choice]:
    try:
        choices = [Choice(*each) for each in saved]
    except TypeError:
        choices = None
    if choices is None or not all(
        tuple(map(type, each)) == (int, bool, float) and 0 < each.bytes_per_second < math.inf
        for each in choices
    ):
        raise ValueError("the choices in the hook's state are malformed")
    return choices


def _mismatch(key: str, saved: Any, here: Any) -> str:
    if key == "parameters" and isinstance(saved, list):
        pairs = zip([*saved, "no more"], [*here, "no more"], strict=False)
        saved, here = next((old, new) for old, new in pairs if repr(old) != repr(new))
        return f"the state is another model's: it has parameter {saved} where this one has {here}"
    return f"the state was saved with {key} {saved}, but this hook has {key} {here}"
