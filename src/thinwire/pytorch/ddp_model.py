"""What thinwire asks of a DistributedDataParallel model, and leaves in it."""

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from thinwire._kernels.dtypes import FLOATS
from thinwire.arrays import interop
from thinwire.private_names import private, require_private

_PRIVATE_NAMES = (
    *("_comm_hooks", "_get_ddp_logging_data", "_join_config"),
    *("_module_parameters", "_use_python_reducer"),
)


def bucket_options(model: DistributedDataParallel) -> dict[str, Any]:
    """The options that shape the buckets, under the names that this release of PyTorch has."""
    prefixes = "bucket_bytes_cap", "find_unused_parameters", "static_graph"
    return {name: value for name, value in vars(model).items() if name.startswith(prefixes)}


def has_hook(model: DistributedDataParallel) -> bool:
    return bool(private(model, "_get_ddp_logging_data")().get("comm_hook"))


def shares_buffers(model: DistributedDataParallel) -> bool:
    """PyTorch 2.13 renames the option."""
    return private(model, "forward_sync_buffers", "broadcast_buffers")


def shared_buffers(model: DistributedDataParallel) -> list[torch.Tensor]:
    """Those that DDP keeps the same on all ranks."""
    return buffer_finder(model)()


def buffer_finder(model: DistributedDataParallel) -> Callable[[], list[torch.Tensor]]:
    """`shared_buffers`, also once a trainer has dropped the wrapper."""
    named = model.module.named_buffers if shares_buffers(model) else tuple
    ignored = model.parameters_to_ignore
    return lambda: [each for name, each in named() if name not in ignored]


def finds_unused(model: DistributedDataParallel) -> bool:
    """What the reducer was built to do. Scripts set the attribute later, to no effect."""
    return bool(model._get_ddp_logging_data()["find_unused_parameters"])


def sparse_tables(model: torch.nn.Module) -> list[torch.Tensor]:
    modules: Any = model.modules()
    return [
        m.weight for m in modules if getattr(m, "sparse", None) is True and hasattr(m, "weight")
    ]


def check_supported(
    model: DistributedDataParallel, parameters: Mapping[str, torch.Tensor], has_momentum: bool
) -> None:
    require_private(model, *_PRIVATE_NAMES)
    require_private(model.reducer, "_get_local_used_map", "_update_process_group")
    if has_hook(model) or model.mixed_precision:
        raise ValueError("this model already has a communication hook, and DDP allows only one")
    if model._use_python_reducer:
        raise ValueError(
            "DDP's Python reducer has no buckets to compress; "
            "leave torch._dynamo.config.optimize_ddp at its default"
        )
    if model.skip_all_reduce_unused_params:
        raise ValueError(
            "skip_all_reduce_unused_params=True hides the end of a step from the hook; "
            "turn it off, as unused parameters do not move anyway"
        )
    if not set(model._module_parameters) <= set(model.parameters()):
        raise ValueError(
            "a parameter was replaced after DistributedDataParallel wrapped the model, and "
            "would not be averaged; wrap the model again"
        )
    for name, each in parameters.items():
        interop.check_dtype(interop.as_dtype(each.dtype.to_real()), FLOATS, f"the dtype of {name}")
    if has_momentum and sparse_tables(model):
        raise ValueError("Nesterov's momentum is dense; build embeddings with sparse=False")


def install(model: DistributedDataParallel, on_bucket: Callable[..., Any]) -> None:
    model.register_comm_hook(None, on_bucket)
    # Only the Python reducer reads this list, and it would stop the model being pickled.
    model._comm_hooks.clear()
    model.register_forward_pre_hook(_CopyWarning(is_copy=False))


def override(model: DistributedDataParallel, **methods: Callable[..., Any]) -> None:
    """Replace methods of this one model. A copy is plain, and among the model's present ranks."""
    owner: Any = weakref.proxy(model)
    group, names = model.process_group, {*methods, "__getstate__"}

    def state_for_copy() -> dict[str, Any]:
        present, owner.process_group = owner.process_group, group
        try:
            state = owner.__class__.__getstate__(owner)
        finally:
            owner.process_group = present
        return {name: each for name, each in state.items() if name not in names}

    vars(model).update(methods, __getstate__=state_for_copy)


class _CopyWarning:
    """A copy of a DDP model gets a new reducer, with no hook. That matters only if it trains."""

    def __init__(self, is_copy: bool) -> None:
        self._is_copy = is_copy

    def __reduce__(self) -> tuple[Any, ...]:
        return _CopyWarning, (True,)

    def __call__(self, model: Any, inputs: object) -> None:
        if self._is_copy and torch.is_grad_enabled() and model.training:
            self._is_copy = False
            if not has_hook(model):
                warnings.warn(
                    "this DDP model is a copy, so its gradients travel uncompressed; "
                    "pass the copy to thinwire's register too",
                    stacklevel=1,
                )
