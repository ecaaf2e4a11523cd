"""All that thinwire knows of FSDP2's insides.

FSDP's public hooks cannot replace the exchange between replicas, do not say which parameters a
buffer holds, and on the CPU must finish before backward goes on. So the gradients are taken just
before FSDP would reduce them, and put where it would have put them. FSDP finds nothing to reduce,
and does the rest of its work as usual.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import DistError
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from thinwire._kernels.dtypes import FLOATS
from thinwire.arrays import interop
from thinwire.collectives import torch_transport
from thinwire.collectives.bundles import Split
from thinwire.collectives.transport import Alone, Transport
from thinwire.errors import PeerError
from thinwire.private_names import private, require_private
from thinwire.pytorch.optimizer_sync import in_backward

# Newer releases have these public methods, and so must have what is behind them.
_CAN_ZERO_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")
_CAN_RESET = hasattr(FSDPModule, "reset_iter_state")
_CAN_FINALISE = hasattr(FSDPModule, "finalize_backward")
_CAN_REPLACE_ALL_REDUCE = hasattr(FSDPModule, "set_custom_all_reduce")
# From 2.15 on, FSDP follows each parameter's `grad_dtype`, and accumulates in its own gradient.
_FOLLOWS_GRAD_DTYPE = hasattr(FSDPParam, "unsharded_grad_dtype")
_REDUCERS = "_reduce_scatter_comm", *["_all_reduce_comm"] * _CAN_REPLACE_ALL_REDUCE
# Of FSDP's classes for a parameter and for a unit.
_PARAM_NAMES = (
    *("_module_info", "_orig_size", "fsdp_placement", "is_dtensor", "sharded_param"),
    *("sharded_size", "to_sharded_dtensor", "unsharded_accumulated_grad"),
    "sharded_grad_dtype" if _FOLLOWS_GRAD_DTYPE else "accumulate_unsharded_grad_if_needed",
)
_GROUP_NAMES = (
    *("_all_reduce_hook", *_REDUCERS, "all_reduce_grads", "device", "fsdp_params"),
    *("gradient_divide_factor", "mesh_info", "post_backward", "pre_forward", "reduce_grads"),
    *("_all_gather_result", "unshard", "wait_for_unshard"),
    *["reduce_scatter_unused_params"] * _CAN_ZERO_UNUSED,
)
# The methods of a root's state that end a backward pass.
_ENDS = "_root_post_backward_final_callback", *["finalize_backward"] * _CAN_FINALISE
_FAILURES = ["_reset_iter_state"] * _CAN_RESET
_tensors_in = private(torch.nn.parallel.distributed, "_find_tensors")
_will_run = private(torch._C, "_will_engine_execute_node")


class Shard:
    """One parameter, and this rank's part of it."""

    def __init__(self, fsdp_param: Any, index: int) -> None:
        require_private(fsdp_param, *_PARAM_NAMES)
        require_private(type(fsdp_param), "unsharded_param")
        require_private(fsdp_param.sharded_param, "_local_tensor", "_post_accumulate_grad_hooks")
        self._param, self.index = fsdp_param, index
        self.module: nn.Module = fsdp_param._module_info.module
        self.attribute: str = fsdp_param._module_info.param_name
        self.total: int = fsdp_param._orig_size.numel()
        self.split = Split(index, tuple(fsdp_param._orig_size), fsdp_param.fsdp_placement.dim)
        self.has_other_parallelism: bool = fsdp_param.is_dtensor
        self.was_trainable = self.is_trainable  # at registration

    @property
    def is_trainable(self) -> bool:
        return self.parameter.requires_grad

    @property
    def parameter(self) -> Tensor:
        return self._param.sharded_param

    @property
    def reduce_dtype(self) -> torch.dtype:
        """Known from the first forward pass on."""
        param = self._param
        if _FOLLOWS_GRAD_DTYPE:
            return param.unsharded_grad_dtype or param.orig_dtype
        return param.reduce_dtype or param.param_dtype or param.orig_dtype

    def _whole(self) -> Tensor | None:
        try:
            return self._param.unsharded_param
        except AttributeError:  # until it is first gathered
            return None

    def has_gradient(self) -> bool:
        if (whole := self._whole()) is None:
            return False
        has_any = whole.grad is not None or self._param.unsharded_accumulated_grad is not None
        return has_any and self.is_trainable

    def take_gradient(self) -> Tensor | None:
        """Remove the whole gradient, if any, and return it with the ranks' parts in rank order."""
        param, axis = self._param, self.split.axis
        if (whole := self._whole()) is None:
            return None
        gradient = whole.grad
        if not _FOLLOWS_GRAD_DTYPE and param.unsharded_accumulated_grad is not None:
            param.accumulate_unsharded_grad_if_needed()
            gradient, param.unsharded_accumulated_grad = param.unsharded_accumulated_grad, None
        whole.grad = None
        if gradient is None or axis == 0:
            return gradient
        return torch.stack(gradient.split(param.sharded_size[axis], axis))

    def add_gradient(self, values: Tensor) -> None:
        """Accumulate this rank's part of the mean gradient, as autograd would."""
        weights = self._param.sharded_param
        dtype = self._param.sharded_grad_dtype if _FOLLOWS_GRAD_DTYPE else weights.dtype
        place = weights._local_tensor.device  # which is the CPU if they are offloaded
        values = values.view(self._param.sharded_size).to(place, dtype)
        if weights.grad is None:
            weights.grad = self._param.to_sharded_dtensor(values)
        else:
            weights.grad._local_tensor += values
        for hook in (weights._post_accumulate_grad_hooks or {}).values():
            hook(weights)


class Unit:
    """The parameters of one `fully_shard` call, whose gradients are reduced together."""

    def __init__(self, group: Any, number: int, root: int, first_index: int) -> None:
        require_private(group, *_GROUP_NAMES)
        self._group, self.number, self.root = group, number, root
        self.shards = [Shard(param, i) for i, param in enumerate(group.fsdp_params, first_index)]
        self.device: torch.device = group.device
        # The process groups of the shards and of the replicas. A mesh may lack either.
        private(group.mesh_info, *(names := ("shard_process_group", "replicate_process_group")))
        self.process_groups = tuple(map(vars(group.mesh_info).get, names))
        # FSDP ends a call's backward pass in a node behind its inputs, if any needs a gradient.
        self._nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        self._bare_calls = self._ended_calls = 0  # without a node; in this backward pass
        self._was_held_back = False  # in the last backward pass

    @property
    def is_reduced(self) -> bool:
        """False while `set_requires_gradient_sync(False)` holds."""
        return self._group.reduce_grads

    @property
    def reaches_replicas(self) -> bool:
        """False while `set_requires_all_reduce(False)` holds."""
        return self._group.all_reduce_grads

    @property
    def divide_factor(self) -> float | None:
        return self._group.gradient_divide_factor

    @property
    def zeroes_unused(self) -> bool:
        """Whether a missing gradient counts as zero."""
        return _CAN_ZERO_UNUSED and self._group.reduce_scatter_unused_params

    def has_gradient(self) -> bool:
        return self.is_reduced and any(map(Shard.has_gradient, self.shards))

    def check_not_customised(self) -> None:
        if "post_backward" in vars(self._group):
            raise ValueError("this model is registered already; register it once")
        self._check_stock_reduction()

    def _check_stock_reduction(self) -> None:
        group = self._group
        homes = (type(getattr(group, name)).__module__ for name in _REDUCERS)
        if group._all_reduce_hook is not None or not all(x.startswith("torch.") for x in homes):
            raise ValueError(
                "thinwire replaces FSDP's gradient reduction; leave out set_all_reduce_hook, "
                "set_custom_reduce_scatter and set_custom_all_reduce, and give fully_shard a 2-D "
                "mesh if you need replicas"
            )

    def install(
        self,
        on_forward: Callable[[int], None],
        reduce: Callable[["Unit"], None],
        on_gather: Callable[[int], None],
    ) -> None:
        """`reduce` takes the gradients whenever FSDP would, or learns that there will be none.

        `on_gather` is told the bytes of the whole weights, each time that they are gathered.
        """
        group = self._group

        def unshard(original: Callable[..., None], *arguments: Any, **options: Any) -> None:
            earlier = group._all_gather_result
            _naming_lost_peers(original, *arguments, **options)
            if (gathered := group._all_gather_result) is not earlier:
                on_gather(gathered.all_gather_output.nbytes)

        def pre_forward(original: Callable[..., Any], *arguments: Any) -> Any:
            self._check_stock_reduction()  # one that was set after `register` would never run
            on_forward(self.number)
            inputs = original(*arguments)
            if torch.is_grad_enabled():
                nodes = (each.grad_fn for each in _tensors_in(inputs))
                own = {each for each in nodes if getattr(each, "param_group", None) is group}
                self._nodes |= own
                self._bare_calls += not own
            return inputs

        def post_backward(original: Callable[[], None], *_: Any) -> None:
            self._ended_calls += 1
            if self.has_gradient() or (self.is_reduced and self._has_ended_all_calls()):
                with torch.no_grad():
                    reduce(self)
            zeroes_unused, group.reduce_scatter_unused_params = self.zeroes_unused, False
            try:
                original()
            finally:
                group.reduce_scatter_unused_params = zeroes_unused

        _wrap(group, pre_forward=pre_forward, post_backward=post_backward)
        _wrap(group, unshard=unshard, wait_for_unshard=_naming_lost_peers)

    def _has_ended_all_calls(self) -> bool:
        """Of those in this backward pass. To wait for others would leave the peers waiting."""
        if not in_backward():  # but in `finalize_backward`
            return self._was_held_back
        return self._ended_calls == self._bare_calls + sum(map(_will_run, self._nodes))

    def replicate_among(self, replicas: Any) -> None:
        group = self._group
        if group.gradient_divide_factor is not None:
            raise ValueError(
                "under Trickle, gradients are summed over one machine's ranks only; call "
                "set_gradient_divide_factor after register, with a factor for those"
            )
        group.mesh_info.replicate_process_group = replicas
        _wrap(group, post_backward=lambda original, *arguments: original(*arguments))  # a mark

    def end_backward(self) -> None:
        self._bare_calls = self._ended_calls = 0
        self._was_held_back = not self.is_reduced


class ShardedModel:
    """The units of a model, in an order that all ranks share."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._modules = modules = [each for each in model.modules() if isinstance(each, FSDPModule)]
        self.reshard()  # a forward pass may have left whole parameters in the modules
        self._states: dict[Any, int] = {}  # with the number of the outermost one around each
        for module in modules:
            root = self._states.get(private(module, "_get_fsdp_state")(), len(self._states))
            for inner in (each for each in module.modules() if isinstance(each, FSDPModule)):
                self._states.setdefault(inner._get_fsdp_state(), root)
        self.units: list[Unit] = []
        self.parameters: dict[str, Tensor] = {}
        self.called: dict[int, None] = {}  # units, in their order since the last backward pass
        prefixes = {module: name for name, module in model.named_modules()}
        for state, root in self._states.items():
            require_private(state, "_root_pre_forward", *_ENDS, *_FAILURES)
            # Older releases have one group of parameters per call, or none.
            groups = private(state, "_fsdp_param_groups", "_fsdp_param_group")
            for group in groups if isinstance(groups, list) else filter(None, [groups]):
                self.units.append(unit := Unit(group, len(self.units), root, len(self.parameters)))
                for shard in unit.shards:
                    if shard.module not in prefixes:
                        raise ValueError(
                            "this module is sharded with others; register the whole model"
                        )
                    name = f"{prefixes[shard.module]}.{shard.attribute}".lstrip(".")
                    parameter = getattr(shard.module, shard.attribute)
                    self.parameters[name.replace("_orig_mod.", "")] = parameter
        if not self.units:
            raise ValueError("fully_shard manages none of this model's parameters")

    def open_transports(self) -> list[Transport]:
        """Among the shards, and among the replicas. Nothing is sent yet."""
        first, open_transport = self.units[0], torch_transport.open_transport
        return [
            Alone()
            if each is None
            else open_transport(each, None, "register").for_place(first.device)
            for each in first.process_groups
        ]

    def reshard(self) -> None:
        for module in self._modules:
            module.reshard()

    def replicate_among(
        self, replicas: Any, before_forward: Callable[[], None], after_backward: Callable[[], None]
    ) -> None:
        """Leave FSDP's own reduction in place, but with this process group for the replicas."""

        # Unlike a forward hook, this sees the methods of `register_fsdp_forward_method` too.
        def begin(original: Callable[..., Any], *arguments: Any) -> Any:
            before_forward()
            return original(*arguments)

        def end(original: Callable[..., None], **options: Any) -> None:
            original(**options)
            after_backward()

        for unit in self.units:
            unit.replicate_among(replicas)
        for state in self._states:
            _wrap(state, _root_pre_forward=begin, **dict.fromkeys(_ENDS, end))

    def check_supported(self, has_momentum: bool) -> None:
        if has_momentum:
            raise ValueError(
                "Nesterov would keep the whole model's momentum on every rank, and FSDP exchanges "
                "each micro-batch; leave the momentum in the optimizer, and Nesterov out"
            )
        named, meshes = [*self.parameters.items()], self.units[0].process_groups
        for unit in self.units:
            unit.check_not_customised()
            for shard in unit.shards:
                name, parameter = named[shard.index]
                if shard.has_other_parallelism or unit.process_groups != meshes:
                    raise ValueError(
                        f"{name} has a mesh of its own, as under tensor or expert parallelism; "
                        "give fully_shard plain parameters and one 1-D or 2-D mesh throughout"
                    )
                if shard.is_trainable:
                    dtype = interop.as_dtype(parameter.dtype)
                    interop.check_dtype(dtype, FLOATS, f"the dtype of {name}")

    def install(
        self,
        reduce: Callable[[Unit], None],
        end_backward: Callable[[bool], None],
        on_gather: Callable[[int], None],
    ) -> None:
        """`end_backward` follows each root's backward pass, and is told if that failed."""

        def end(has_failed: bool, original: Callable[..., None], **options: Any) -> None:
            original(**options)
            with torch.no_grad():
                end_backward(has_failed)
            self.called.clear()
            for unit in self.units:
                unit.end_backward()

        for unit in self.units:
            unit.install(self.called.setdefault, reduce, on_gather)
        for state in self._states:
            _wrap(state, **dict.fromkeys(_ENDS, functools.partial(end, False)))
            _wrap(state, **dict.fromkeys(_FAILURES, functools.partial(end, True)))


def _wrap(owner: Any, **wrappers: Callable[..., Any]) -> None:
    """Replace methods of one object. Each wrapper is given the method that it replaces."""
    for name, wrapper in wrappers.items():
        setattr(
            owner, name, torch.compiler.disable(functools.partial(wrapper, getattr(owner, name)))
        )


def _naming_lost_peers(gather: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return gather(*arguments, **options)
    except RuntimeError as error:
        if isinstance(error, DistError) or "gloo" in str(error):  # whose errors have no type
            raise PeerError(f"a rank died, left or did not answer in time ({error})") from None
        raise
