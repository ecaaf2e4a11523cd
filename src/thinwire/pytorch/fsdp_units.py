"""All that thinwire knows of FSDP2's insides.

FSDP's public hooks cannot replace the exchange between replicas, do not say which parameters a
buffer holds, and on the CPU must finish before backward goes on. So the gradients are taken just
before FSDP would reduce them, and put where it would have put them. FSDP finds nothing to reduce,
and does the rest of its work as usual.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


class Shard:
    """One parameter, and this rank's part of it."""

    def __init__(self, fsdp_param: Any, index: int) -> None:
        self._param, self.index = fsdp_param, index
        self.module: nn.Module = fsdp_param._module_info.module
        self.attribute: str = fsdp_param._module_info.param_name
        self.total: int = fsdp_param._orig_size.numel()
        self.shape = tuple(fsdp_param.sharded_size)
        # Ranks own this much each, in order, until the parameter runs out.
        self.largest_shape = tuple(fsdp_param.padded_sharded_param_size)
        self.has_other_parallelism: bool = fsdp_param.is_dtensor

    @property
    def is_trainable(self) -> bool:
        return self._param.sharded_param.requires_grad

    @property
    def reduce_dtype(self) -> torch.dtype:
        """Known from the first forward pass on."""
        return self._param.reduce_dtype or self._param.param_dtype or self._param.orig_dtype

    def take_gradient(self, zero_if_missing: bool) -> Tensor | None:
        """Remove the whole gradient, if any, and return it with the ranks' parts in rank order."""
        param = self._param
        if not hasattr(param, "_unsharded_param"):
            return None
        param.accumulate_unsharded_grad_if_needed()
        gradient = param.unsharded_accumulated_grad
        if gradient is None:
            gradient = param.unsharded_param.grad
        if gradient is None and zero_if_missing:
            gradient = torch.zeros_like(param.unsharded_param)
        param.unsharded_accumulated_grad = param.unsharded_param.grad = None
        axis = param.fsdp_placement.dim
        if gradient is None or axis == 0:
            return gradient
        return torch.stack(gradient.split(self.shape[axis], axis))

    def add_gradient(self, values: Tensor) -> None:
        """Accumulate this rank's part of the mean gradient, as autograd would."""
        weights = self._param.sharded_param
        values = values.view(self.shape).to(weights._local_tensor)  # which may be offloaded
        if weights.grad is None:
            weights.grad = self._param.to_sharded_dtensor(values)
        else:
            weights.grad._local_tensor += values
        for hook in (weights._post_accumulate_grad_hooks or {}).values():
            hook(weights)


class Unit:
    """The parameters of one `fully_shard` call, whose gradients are reduced together."""

    def __init__(self, group: Any, first_index: int) -> None:
        self._group = group
        self.shards = [Shard(param, i) for i, param in enumerate(group.fsdp_params, first_index)]
        self.device: torch.device = group.device
        # The process groups of the shards and of the replicas. Either may be None.
        self.process_groups = tuple(
            getattr(group.mesh_info, f"{kind}_process_group", None)
            for kind in ("shard", "replicate")
        )

    @property
    def reaches_replicas(self) -> bool:
        """False while `set_requires_all_reduce(False)` holds."""
        return self._group.all_reduce_grads

    @property
    def divide_factor(self) -> float | None:
        return self._group.gradient_divide_factor

    @property
    def zeroes_unused(self) -> bool:
        """Whether a missing gradient counts as zero; an option that older releases lack."""
        return getattr(self._group, "reduce_scatter_unused_params", False)

    def check_not_customised(self) -> None:
        group = self._group
        if "post_backward" in vars(group):
            raise ValueError("this model is registered already; register it once")
        is_stock = type(group._reduce_scatter_comm).__module__.startswith("torch.")
        if group._all_reduce_hook is not None or not is_stock:
            raise ValueError(
                "thinwire replaces FSDP's gradient reduction; leave out set_all_reduce_hook and "
                "set_custom_reduce_scatter, and give fully_shard a 2-D mesh if you need replicas"
            )

    def replace_reduction(self, reduce: Callable[["Unit"], None]) -> None:
        """Call `reduce`, which takes the gradients, whenever FSDP would reduce them."""
        group, original = self._group, self._group.post_backward

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def post_backward(*unused: Any) -> None:
            if group.reduce_grads:
                with torch.no_grad():
                    reduce(self)
            zeroes_unused, group.reduce_scatter_unused_params = self.zeroes_unused, False
            try:
                original()
            finally:
                group.reduce_scatter_unused_params = zeroes_unused

        group.post_backward = post_backward


class ShardedModel:
    """The units of a model, in an order that all ranks share."""

    def __init__(self, model: nn.Module) -> None:
        modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for module in modules:
            module.reshard()  # a forward pass may have left whole parameters in the modules
        self._states = list(dict.fromkeys(module._get_fsdp_state() for module in modules))
        self.units: list[Unit] = []
        self.parameters: dict[str, Tensor] = {}
        prefixes = {module: name for name, module in model.named_modules()}
        for group in (group for state in self._states for group in _groups(state)):
            self.units.append(unit := Unit(group, len(self.parameters)))
            for shard in unit.shards:
                if shard.module not in prefixes:
                    raise ValueError("this module is sharded with others; register the whole model")
                name = f"{prefixes[shard.module]}.{shard.attribute}".lstrip(".")
                parameter = getattr(shard.module, shard.attribute)
                self.parameters[name.replace("_orig_mod.", "")] = parameter

    def after_backward(self, finish: Callable[[], None], abandon: Callable[[], None]) -> None:
        """Call `finish` when FSDP ends a backward pass, and `abandon` on `reset_iter_state()`."""
        calls = {"_root_post_backward_final_callback": finish, "_reset_iter_state": abandon}
        for state in self._states:
            for name, call in calls.items():
                if hasattr(state, name):
                    setattr(state, name, _in_turn(getattr(state, name), call))


def _groups(state: Any) -> list[Any]:
    """Older releases have one group of parameters per call, or none."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _in_turn(first: Callable[[], None], second: Callable[[], None]) -> Callable[[], None]:
    def both() -> None:
        first()
        with torch.no_grad():
            second()

    return torch.compiler.disable(both)
