"""A model's parameters, as they lie in a buffer of real numbers."""

from collections.abc import Mapping

import torch
from torch import Tensor

from thinwire.collectives.holdings import View, strides_of


def trainable(model: torch.nn.Module) -> dict[str, Tensor]:
    """The parameters that get gradients, under names that `torch.compile` does not change."""
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())  # set by users, or absent
    named = ((name, each) for name, each in model.named_parameters() if name not in ignored)
    return {name.replace("_orig_mod.", ""): each for name, each in named if each.requires_grad}


def refuse_thawed(frozen: Mapping[str, Tensor]) -> None:
    for name, parameter in frozen.items():
        if parameter.requires_grad:
            raise RuntimeError(
                f"{name} was frozen when the model was registered, and would differ between "
                "machines; register first, and then freeze what is to be thawed later"
            )


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _memory_order(values: Tensor) -> list[int]:
    """The order of the axes in DDP's buckets, which `channels_last` changes."""
    axes = sorted(range(values.dim()), key=lambda axis: -values.stride()[axis])
    is_kept = values.permute(axes).is_contiguous() and not values.is_contiguous()
    return axes if is_kept else sorted(axes)


def in_memory_order(parameter: Tensor) -> Tensor:
    values = real(parameter.detach())
    return values.permute(_memory_order(values))


def view_of(index: int, parameter: Tensor) -> View:
    values = real(parameter.detach())
    axes, strides = _memory_order(values), strides_of(values.shape)
    return View(index, 0, [values.shape[axis] for axis in axes], [strides[axis] for axis in axes])
