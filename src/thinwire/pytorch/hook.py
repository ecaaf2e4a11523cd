"""What `register` returns: a model's compressed means, with their statistics and checkpoints."""

import json
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from thinwire.arrays.interop import as_tensor
from thinwire.codecs import parse, weight_decay
from thinwire.codecs.base import Codec
from thinwire.codecs.parse import CodecLike
from thinwire.codecs.policy import SMALL, UNCOMPRESSED, Policy, default_codec
from thinwire.codecs.recipe import Step
from thinwire.codecs.state import State
from thinwire.codecs.stateful import Stateful, recipe_of
from thinwire.collectives.agreement import swap_json
from thinwire.collectives.boxes import Ring
from thinwire.collectives.pipeline import Pipeline
from thinwire.collectives.transport import Transport
from thinwire.errors import PeerError
from thinwire.pytorch.auto import Auto, Choice
from thinwire.pytorch.streams import OneStream
from thinwire.pytorch.training import Training

_STATE_VERSION = 1
_START = struct.Struct("<QI")  # a rank's steps, and a checksum of what it has learned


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
        self._shapes = [[name, list(tensor.shape)] for name, tensor in parameters.items()]
        self._quantisations, self._accumulates = 0, False
        self._auto: Auto | None = None
        self._transports: Sequence[Transport] = ()
        self._has_begun = False
        self._choose_policy()
        self._recipe = self._compressing.recipe  # only its bits can change, by default or auto
        self._training: Training | None = None
        self._one_stream, self._ring = OneStream(), Ring()
        self._follow(scaler, optimizer)
        self._rank = 0
        self._machines: tuple[int, ...] = (0,)
        self._state, self._pipeline = State(), Pipeline()
        self._steps = self._bytes_sent = self._bytes_plain = self._plain_before = 0

    @property
    def codec(self) -> Codec | Stateful:
        """The codec in use now, for all but small tensors."""
        return self._policy.recipe.codec if isinstance(self._asked, str) else self._asked

    def stats(self) -> dict[str, Any]:
        """This rank's totals.

        `bytes_plain` is what a plain all-reduce would have sent, and `bytes_saved` that less
        `bytes_sent`. Bytes that stay inside a machine count only if there is no other machine.
        `steps` counts exchanges, and is the one figure that goes on from a loaded state, as do
        the `choices` of "auto": the step and codec of each, and the link's speed that led to it.
        """
        choices = [
            {
                "step": step,
                "codec": str((self._compressing if compresses else UNCOMPRESSED).recipe.codec),
                "link_mbit": speed * 8e-6,
            }
            for step, compresses, speed in (self._auto.choices if self._auto else [])
        ]
        return {
            "codec": str(self.codec),
            "steps": self._steps,
            "bytes_sent": self._bytes_sent,
            "bytes_plain": self._bytes_plain,
            "bytes_saved": self._bytes_plain - self._bytes_sent,
            "coding_seconds": self._pipeline.coding_seconds,
            "waiting_seconds": self._pipeline.waiting_seconds,
            "choices": choices,
        }

    def state_dict(self) -> dict[str, Any]:
        """What a run needs to continue bit for bit; it loads with `weights_only=True`.

        With a stateless codec, any rank's state serves all ranks, at any world size. With
        feedback or momentum each rank saves and loads its own.
        """
        with self._one_stream.again():
            if self._training:
                self._training.settle()
            carried = self._state.save()
        for entries in carried.values():
            for entry in entries:
                entry["values"] = as_tensor(entry["values"])
        progress = {"steps": self._steps, "has carried": bool(carried), "carried": carried}
        return {**self._identity(), **self._placement(), **progress, **self._learned()}

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Continue from `state_dict`; call it on every rank.

        Residuals and momentum from another rank or world are refused, or with `strict=False`
        replaced by zeros, as at the start of training.
        """
        identity, placement = self._identity(), self._placement()
        keys = [*identity, *placement, "steps", "carried", "accumulates", "choices"]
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
        self._state, self._steps = carried, state["steps"]
        self._accumulates = state["accumulates"] is True
        self._choose_policy()
        if self._auto:
            self._auto.resume(choices)

    def _connect(
        self, transports: Sequence[Transport], quantisations: int, device: torch.device
    ) -> None:
        """Learn which links gradients cross, and how often they are quantised on their way."""
        self._transports, self._quantisations = transports, quantisations
        self._choose_policy()
        if self._asked == "auto":
            self._auto = Auto(transports, device)

    def _choose_policy(self) -> None:
        # Without no_sync(), each exchange quantises the sum so far once more.
        default = default_codec(self._quantisations + self._accumulates)
        codec = default if isinstance(self._asked, str) else self._asked
        self._compressing = Policy(recipe_of(codec), SMALL)

    @property
    def _policy(self) -> Policy:
        return UNCOMPRESSED if self._auto and not self._auto.compresses else self._compressing

    def _follow(self, scaler: Any, optimizer: Any) -> None:
        """Take each step's settings from these. Trainers make new ones for a second run."""
        if self._training:
            with self._one_stream.again():
                self._training.settle()
        if isinstance(self.codec, Stateful):
            self._training = Training(
                self.codec, self._parameters, optimizer, scaler, self._one_stream
            )

    def _identity(self) -> dict[str, Any]:
        return {"version": _STATE_VERSION, "codec": str(self._asked), "parameters": self._shapes}

    def _placement(self) -> dict[str, Any]:
        machines = list(self._machines)
        return {"world size": len(machines), "rank": self._rank, "machines": machines}

    def _learned(self) -> dict[str, Any]:
        """What decides the codec, and so must be the same on all ranks."""
        choices = [list(choice) for choice in self._auto.choices] if self._auto else []
        return {"accumulates": self._accumulates, "choices": choices}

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
        return self._training.step(self._state) if self._training else Step(self._state)

    @property
    def _seed(self) -> int:
        return (((self._recipe.codec.seed or 0) << 32) + self._steps) % 2**64

    def _finish_step(self, crossed_all_links: bool = True) -> None:
        self._pipeline.finish()
        if self._training:
            self._training.exchanged(self._state)
        else:
            self._state.finish_step()
        self._steps += 1
        if self._auto and crossed_all_links:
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
