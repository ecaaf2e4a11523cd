"""The one line that users add."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from thinwire.codecs.parse import read_trickle
from thinwire.codecs.trickle import Trickle
from thinwire.codecs.wrappers import CodecLike
from thinwire.private_names import private
from thinwire.pytorch import ddp_model
from thinwire.pytorch.ddp import DDPHook
from thinwire.pytorch.fsdp import FSDPHook
from thinwire.pytorch.fsdp_units import ShardedModel
from thinwire.pytorch.hook import Hook, IdleHook
from thinwire.pytorch.trickle.ddp import DDPTrickle
from thinwire.pytorch.trickle.fsdp import FSDPTrickle

# Where torch.compile and Lightning Fabric keep a model. Parameters are named as without them.
_WRAPPERS = {"OptimizedModule": "_orig_mod", "_FabricModule": "_forward_module"}


def register(
    model: nn.Module,
    codec: CodecLike | None = None,
    *,
    scaler: Any = None,
    optimizer: Optimizer | list[Optimizer] | None = None,
    sparse_codec: CodecLike | None = None,
) -> Hook:
    """Compress the gradients that `model` exchanges. Call it on every rank, before training.

    `model` is a `DistributedDataParallel` or a wrapper around one, or the root of a model under
    `fully_shard`. Under DDP all ranks get rank 0's weights, and only those that differ are sent.

    By default each tensor gets the fewest bits that its measured noise allows, which needs
    nothing else. "auto" does that only where it measures a gain. A codec with feedback or
    momentum needs the `GradScaler` as `scaler`, if there is one, and follows the learning rate of
    `optimizer`. Without a process group, or in a group of one, an unwrapped model is left as it is.

    `Trickle`, or "trickle", is for the slowest links: machines take their own steps, and their
    weights differ until `hook.sync()`.

    Sparse gradients are averaged exactly, unless `sparse_codec` names a stateless codec for them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    while inner := _WRAPPERS.get(type(model).__name__):
        model = private(model, inner)
    trickle = _trickle_in(codec, sparse_codec)
    if (ddp := _ddp_in(model)) is not None:
        if trickle:
            if ddp.process_group.size() == 1 and not ddp_model.has_hook(ddp):
                return IdleHook(ddp.module, trickle, optimizer)
            return DDPTrickle(ddp, trickle, optimizer)
        return DDPHook(ddp, codec, scaler, optimizer, sparse_codec)
    for module in model.modules():
        if isinstance(module, FullyShardedDataParallel):
            raise TypeError("FSDP1 is not supported; shard the model with fully_shard (FSDP2)")
        if isinstance(module, nn.DataParallel):
            raise TypeError(
                "DataParallel sends nothing over a network; start a process per device, as "
                "torchrun does, and use DistributedDataParallel"
            )
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        if trickle:
            return FSDPTrickle(ShardedModel(model), trickle, optimizer)
        return FSDPHook(model, codec, scaler, optimizer)
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise TypeError(
            f"this {type(model).__name__} exchanges no gradients; wrap it in "
            "DistributedDataParallel and register the wrapper, or apply fully_shard first"
        )
    return IdleHook(model, codec, optimizer)


def _trickle_in(codec: CodecLike | None, sparse_codec: CodecLike | None) -> Trickle | None:
    try:
        trickle = read_trickle(codec)
    except ValueError:
        return None  # the hook reads it again, and then tells the other ranks too
    if trickle and sparse_codec is not None:
        raise ValueError("Trickle sends weights and no gradients; leave out sparse_codec")
    return trickle


def _ddp_in(model: nn.Module) -> DistributedDataParallel | None:
    """The DDP module that `model` is or holds, which must have all that `model` trains."""
    ddp = next((m for m in model.modules() if isinstance(m, DistributedDataParallel)), None)
    if ddp is None:
        return None
    inside = set(ddp.parameters())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in inside:
            raise TypeError(
                f"this {type(model).__name__} trains {name} outside its first DDP module; "
                "register each DDP module itself, or wrap the whole model in one"
            )
    return ddp
