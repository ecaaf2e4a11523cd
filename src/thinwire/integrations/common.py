"""Registering a hook with what a framework has built."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from thinwire.codecs.wrappers import CodecLike, codec_or_mode
from thinwire.collectives.sparse_mean import row_codec
from thinwire.pytorch.hook import Hook
from thinwire.pytorch.register import register


def optimizers_of(model: nn.Module, optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """Those that update `model`, from the optimizers of all of a framework's models."""
    parameters = set(model.parameters())
    return [
        each
        for each in optimizers
        if any(parameters.intersection(group["params"]) for group in each.param_groups)
    ]


class LateHook:
    """For trainers, which wrap the model only when training begins. Until then `hook` is None."""

    def __init__(
        self, codec: CodecLike | None = None, *, sparse_codec: CodecLike | None = None
    ) -> None:
        self.hook: Hook | None = None
        self._sparse_codec = row_codec(sparse_codec)
        self._codec = codec_or_mode(codec)
        self._model: weakref.ref[nn.Module] | None = None

    def _register(self, model: nn.Module, scaler: Any, optimizers: Iterable[Optimizer]) -> Hook:
        """A second run on the same wrapper keeps its hook."""
        scaler, optimizer = scaler or False, optimizers_of(model, optimizers)
        if self.hook is not None and self._model is not None and self._model() is model:
            self.hook.follow(scaler, optimizer)
        else:
            self.hook = register(
                model,
                self._codec,
                scaler=scaler,
                optimizer=optimizer,
                sparse_codec=self._sparse_codec,
            )
            self._model = weakref.ref(model)
        return self.hook

    def _sync(self) -> None:
        if self.hook is not None:
            self.hook.sync()

    def __getstate__(self) -> dict[str, Any]:
        """A hook belongs to its process, and trainers pickle callbacks to start others."""
        return {**vars(self), "hook": None, "_model": None}
