"""The Lightning callback, less its base class, which each of Lightning's two packages defines."""

from typing import Any

import torch.distributed as dist
from torch import nn

from thinwire.codecs.stateful import Stateful
from thinwire.integrations.checkpoints import rank_and_size, restore
from thinwire.integrations.common import LateHook

_KEY = "thinwire"


class LightningEvents(LateHook):
    """What the callback does at each of Lightning's events."""

    _loaded: list[Any] | None = None  # holds this rank's state, or None if the checkpoint lacks it

    def on_train_start(self, trainer: Any, module: nn.Module) -> None:
        """By now every strategy has wrapped the model, and has read any checkpoint."""
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        hook = self._register(trainer.strategy.model, scaler, trainer.optimizers)
        if self._loaded is not None:
            restore(hook, self._loaded[0])
            self._loaded = None

    def on_save_checkpoint(
        self, trainer: Any, module: nn.Module, checkpoint: dict[str, Any]
    ) -> None:
        """Only rank 0 writes, so it collects the states; in turn, as they may cross its GPU."""
        if self.hook is None:
            return
        states = checkpoint[_KEY] = [self.hook.state_dict()]
        rank, size = rank_and_size()
        if not isinstance(self.hook.codec, Stateful):
            return
        if rank:
            dist.send_object_list(states, dst=0)
            return
        for sender in range(1, size):
            dist.recv_object_list(received := [None], src=sender)
            states += received

    def on_load_checkpoint(
        self, trainer: Any, module: nn.Module, checkpoint: dict[str, Any]
    ) -> None:
        """Hold this rank's state until there is a hook to take it."""
        if trainer.state.fn == "fit":
            states, rank = checkpoint.get(_KEY, []), trainer.global_rank
            self._loaded = states[rank : rank + 1] or [None]
