"""The one line that users add."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire.codecs.parse import CodecLike
from thinwire.pytorch.ddp import DDPHook
from thinwire.pytorch.hook import Hook, IdleHook


def register(
    model: nn.Module,
    codec: CodecLike | None = None,
    *,
    scaler: Any = None,
    optimizer: Optimizer | None = None,
) -> Hook:
    """Compress the gradients that `model` exchanges. Call it on every rank, before training.

    The default codec, `Rotated(4)`, has no state and needs nothing else. A codec with feedback or
    momentum needs the `GradScaler` as `scaler`, if there is one, and follows the learning rate of
    `optimizer`. Without a process group, or in a group of one, an unwrapped model is left as it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    if isinstance(model, DistributedDataParallel):
        return DDPHook(model, codec, scaler, optimizer)
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise TypeError(
            f"this {type(model).__name__} exchanges no gradients; wrap it in "
            "DistributedDataParallel first, and register the wrapper"
        )
    return IdleHook(model, codec, optimizer)
