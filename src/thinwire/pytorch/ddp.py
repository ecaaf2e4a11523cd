"""The communication hook for DistributedDataParallel."""

# DDP compares the hook's annotations with real classes, so they must not be postponed.

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel

from thinwire._kernels.capture import refuse_capture
from thinwire._kernels.dtypes import FLOATS, Buffer
from thinwire.arrays import interop
from thinwire.codecs.parse import CodecLike
from thinwire.codecs.policy import SMALL, Policy
from thinwire.codecs.recipe import Step
from thinwire.codecs.weight_decay import add_decay_momentum
from thinwire.collectives import torch_transport
from thinwire.collectives.agreement import FailTogether, agree
from thinwire.collectives.exchange import Round
from thinwire.collectives.group import Group
from thinwire.collectives.low_rank import LowRankPlan, plan_mean
from thinwire.collectives.mean import MeanPlan, quantisations
from thinwire.collectives.process_group import TorchTransport
from thinwire.collectives.shards import Placed
from thinwire.collectives.sparse_mean import row_codec, sparse_mean
from thinwire.collectives.transport import Metered, Wait
from thinwire.pytorch.hook import Hook, trainable
from thinwire.pytorch.training import in_backward

# These shape the buckets. Older releases of PyTorch have no list of caps.
_SHARED_OPTIONS = (
    "bucket_bytes_cap",
    "bucket_bytes_cap_default",
    "bucket_bytes_cap_list",
    "find_unused_parameters",
    "static_graph",
)


class _Bucket(NamedTuple):
    tensors: list[int]
    placed: list[Placed]
    policy: Policy
    plan: MeanPlan | LowRankPlan
    # DDP's buffer and a view of its values, once DDP has kept it for a second step.
    buffer: torch.Tensor | None = None
    values: Buffer = None


class DDPHook(Hook):
    def __init__(
        self,
        model: DistributedDataParallel,
        codec: CodecLike | None,
        scaler: Any,
        optimizer: Any,
        sparse_codec: CodecLike | None,
    ) -> None:
        group = Group(
            torch_transport.open_transport(model.process_group, None, "register").for_place(
                model.device
            )
        )
        self._transport = cast(TorchTransport, group.transport)
        with FailTogether(self._transport, reveal=True):
            named = trainable(model.module)
            # DDP goes on exchanging parameters that were frozen after it wrapped them.
            expected = set(named.values())
            others = [each for each in model.parameters() if each not in expected]
            super().__init__(named, codec, scaler, optimizer, others)
            self._check_supported(model)
            self._sparse_codec = row_codec(sparse_codec)
        settings = {
            "call": "register",
            "codec": self._asked,
            "sparse_codec": self._sparse_codec,
            "seed": self._recipe.codec.seed,
            "parameters": self._shapes,
            "dtypes": [parameter.dtype for parameter in named.values()],
            **{option: getattr(model, option, None) for option in _SHARED_OPTIONS},
        }
        agree(self._transport, settings)
        self._rank, self._machines = group.rank, group.machines
        self._indices = {id(parameter): i for i, parameter in enumerate(self._parameters)}
        tables = [each.weight for each in model.modules() if _has_sparse_gradient(each)]
        sparse = [self._indices.get(id(each), -1) for each in tables]
        self._connect([group], quantisations(self._machines), model.device, True, sparse)
        self._sizes = [_real(each).numel() for each in named.values()] + [0] * len(others)
        self._buckets: dict[int, _Bucket | None] = {}
        self._has_checked_seed = False  # in this step
        self._step, self._gain = Step(self._state), 1.0
        # The reducer holds this hook from C++, where the garbage collector would miss a cycle.
        self._model = weakref.proxy(model)
        model.register_comm_hook(None, self._on_bucket)
        # Only the Python reducer reads this list, and it would stop the model being pickled.
        model._comm_hooks.clear()

    def _check_supported(self, model: DistributedDataParallel) -> None:
        if model._get_ddp_logging_data().get("comm_hook") or model.mixed_precision:
            raise ValueError("this model already has a communication hook, and DDP allows only one")
        if getattr(model, "_use_python_reducer", False):
            raise ValueError(
                "DDP's Python reducer has no buckets to compress; "
                "leave torch._dynamo.config.optimize_ddp at its default"
            )
        if getattr(model, "skip_all_reduce_unused_params", False):
            raise ValueError(
                "skip_all_reduce_unused_params=True hides the end of a step from the hook; "
                "turn it off, as unused parameters do not move anyway"
            )
        if not set(model._module_parameters) <= set(model.parameters()):
            raise ValueError(
                "a parameter was replaced after DistributedDataParallel wrapped the model, and "
                "would not be averaged; wrap the model again"
            )
        for (name, _), parameter in zip(self._shapes, self._parameters, strict=False):
            dtype = interop.as_dtype(_real(parameter).dtype)
            interop.check_dtype(dtype, FLOATS, f"the dtype of {name}")
        if self._recipe.momentum and any(map(_has_sparse_gradient, model.modules())):
            raise ValueError("Nesterov's momentum is dense; build embeddings with sparse=False")

    def _on_bucket(self, state: None, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer, index = bucket.buffer(), bucket.index()
        place = buffer.device
        if index == 0:
            refuse_capture(place, "thinwire's hook")
        with self._one_stream.beside(place):
            future = self._add_bucket(bucket, buffer, index)
        if bucket.is_last():
            self._one_stream.join()
        return future

    def _add_bucket(
        self, bucket: GradBucket, buffer: torch.Tensor, index: int
    ) -> torch.futures.Future[torch.Tensor]:
        if index == 0:
            self._begin_step()
        # A future that follows streams is slow. On CUDA the last call leaves all work ordered
        # before its own stream, which autograd then waits for, as for any gradient.
        devices: Any = None if buffer.is_cpu or buffer.is_cuda else [buffer.device]
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future(devices=devices)
        if buffer.is_sparse:
            self._pipeline.add(self._average_sparse(buffer, future), 0)
        elif self._auto and not self._auto.compresses:
            self._pipeline.add(self._all_reduce(buffer, future), 1)
        else:
            described = self._describe(bucket, buffer, index)
            if self._watch and self._watch.is_looking:
                self._watch.see(_real(buffer).view(-1), described.placed)
            # Where only the hook's stream waits, one more round decodes beside the backward pass.
            rounds = described.plan.rounds + self._transport.reaches_devices
            self._pipeline.add(self._average(described, buffer, future), rounds)
        if bucket.is_last():
            self._finish_step()
        return future

    def _begin_step(self) -> None:
        self._step, self._gain = self._next_step(), 1.0
        self._has_checked_seed = False
        if self._model._join_config.enable:
            self._follow_active_ranks()

    def _follow_active_ranks(self) -> None:
        """A rank that has run out of data still owns shards, but no longer steps its schedule."""
        if self._recipe.keeps_decay_momentum and np.any(self._step.weight_decay):
            raise ValueError(
                "under join(), 1-bit with Nesterov cannot keep its weight decay equal on all "
                "ranks; set weight_decay=0, or use another codec"
            )
        is_active = in_backward()
        step, count = self._step, len(self._parameters)
        rates = np.broadcast_to(step.learning_rate, count)
        own = np.hstack([is_active, float(step.loss_scale), rates])
        own = own if self._recipe.is_stateful else own[:2]
        rows = np.frombuffer(self._transport.gather(own.tobytes())).reshape(-1, len(own))
        active = rows[rows[:, 0] == 1]
        if not is_active and self._recipe.is_stateful:
            self._step = step._replace(loss_scale=active[0, 1], learning_rate=active[0, 2:])
        if not self._model._divide_by_initial_world_size:
            self._gain = len(rows) / len(active)

    def _describe(self, bucket: GradBucket, buffer: torch.Tensor, index: int) -> _Bucket:
        """DDP rearranges its buckets after the first step."""
        known, policy = self._buckets.get(index), self._policy
        # Plans make collective calls of their own, so one rank must not renew its plan alone.
        if known and known.policy is not policy:
            fits = known.policy.codecs_of(known.tensors) == policy.codecs_of(known.tensors)
            known = self._buckets[index] = known._replace(policy=policy) if fits else None
        if known and known.buffer is buffer:
            return known
        tensors = [self._indices[id(parameter)] for parameter in bucket.parameters()]
        if known is None or known.tensors != tensors:
            placed, start = [], 0
            for tensor in tensors:
                in_memory = _in_memory_order(self._parameters[tensor])
                placed.append(Placed(tensor, start, tuple(in_memory.shape)))
                start += in_memory.numel()
            dtype = interop.as_dtype(_real(buffer).dtype)
            plan = plan_mean(self._transport, self._machines, policy, dtype, placed, self._sizes)
            known, self._has_new_plans = _Bucket(tensors, placed, policy, plan), True
        elif buffer.is_cpu or interop.stays(buffer):
            known = known._replace(buffer=buffer, values=_values(buffer))
        self._buckets[index] = known
        return known

    def _average(
        self, bucket: _Bucket, buffer: torch.Tensor, future: torch.futures.Future[torch.Tensor]
    ) -> Iterator[Wait]:
        values = _values(buffer) if bucket.values is None else bucket.values
        checks_seed, self._has_checked_seed = not self._has_checked_seed, True
        yield from bucket.plan.run(
            Round(values, values, self._seed, self._step, self._ring, checks_seed)
        )
        if self._recipe.keeps_decay_momentum:
            weights = {
                (tensor, start): interop.as_buffer(
                    _in_memory_order(self._parameters[tensor])
                ).ravel()
                for tensor, start, _ in bucket.placed
                if self._parameters[tensor].numel() >= SMALL
            }
            add_decay_momentum(values, weights, self._step)
        if type(values) is np.ndarray and not buffer.is_cpu:
            _real(buffer).view(-1).copy_(interop.as_tensor(values))
        if watch := self._wanting_means:
            watch.see_mean(_real(buffer).view(-1), bucket.placed)
        if self._gain != 1:
            _real(buffer).mul_(self._gain)
        self._bytes_sent += bucket.plan.bytes_sent
        self._bytes_plain += self._plain_bytes(buffer)
        future.set_result(buffer)

    def _all_reduce(
        self, buffer: torch.Tensor, future: torch.futures.Future[torch.Tensor]
    ) -> Iterator[Wait]:
        """What DDP does without a hook."""
        yield self._transport.start_sum(_real(buffer).mul_(self._gain / self._transport.size))
        self._bytes_sent += self._plain_bytes(buffer)
        self._bytes_plain += self._plain_bytes(buffer)
        future.set_result(buffer)

    def _plain_bytes(self, buffer: torch.Tensor) -> int:
        return 2 * buffer.nbytes * (self._transport.size - 1) // self._transport.size

    def _average_sparse(
        self, gradient: torch.Tensor, future: torch.futures.Future[torch.Tensor]
    ) -> Iterator[Wait]:
        """Done at the end of the step, since its sizes take a round trip to learn."""
        yield from ()
        # An empty gradient may have any number of sparse axes.
        ids = gradient._indices()[0].unsqueeze(1)
        rows = gradient._values().reshape(len(ids), *gradient.shape[1:])
        metered = Metered(self._transport)
        coords, values = sparse_mean(
            metered, interop.as_numpy(ids), interop.as_numpy(rows), self._sparse_codec, self._seed
        )
        if self._gain != 1:
            values *= self._gain
        if self._recipe.is_stateful:
            self._state.note(bool(np.isfinite(values).all()))
        self._bytes_sent += metered.bytes_sent
        self._bytes_plain += metered.bytes_sent
        ids, rows = interop.like(coords, ids).T, interop.like(values, rows)
        future.set_result(
            torch.sparse_coo_tensor(
                ids, rows, gradient.shape, is_coalesced=True, check_invariants=False
            )
        )


def _has_sparse_gradient(module: Any) -> bool:
    return getattr(module, "sparse", None) is True and hasattr(module, "weight")


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _values(buffer: torch.Tensor) -> Buffer:
    return interop.as_buffer(_real(buffer).view(-1))


def _in_memory_order(parameter: torch.Tensor) -> torch.Tensor:
    """The parameter with its axes in the bucket's order, which `channels_last` changes."""
    real = _real(parameter.detach())
    permuted = real.permute(sorted(range(real.dim()), key=lambda axis: -real.stride()[axis]))
    return permuted if permuted.is_contiguous() and not real.is_contiguous() else real
