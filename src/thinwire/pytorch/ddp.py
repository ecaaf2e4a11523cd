"""The communication hook for DistributedDataParallel."""

# DDP compares the hook's annotations with real classes, so they must not be postponed.

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from thinwire._kernels.capture import refuse_capture
from thinwire._kernels.dtypes import FLOAT32, Buffer, DType
from thinwire.arrays import interop
from thinwire.codecs.plan import Placed
from thinwire.codecs.state import Step
from thinwire.codecs.wrappers import CodecLike
from thinwire.collectives import torch_transport
from thinwire.collectives.agreement import FailTogether, agree
from thinwire.collectives.bundles import Bundle, Whole
from thinwire.collectives.group import Group
from thinwire.collectives.holdings import View
from thinwire.collectives.mean import Peers, homes_of, quantisations
from thinwire.collectives.process_group import TorchTransport
from thinwire.collectives.sparse_mean import row_codec
from thinwire.pytorch import ddp_model
from thinwire.pytorch.auto import AllReduce
from thinwire.pytorch.ddp_extras import DDPExtras
from thinwire.pytorch.ddp_unused import ReducersGroup
from thinwire.pytorch.equalise import equalise
from thinwire.pytorch.hook import Hook
from thinwire.pytorch.optimizer_sync import in_backward
from thinwire.pytorch.parameters import in_memory_order, real, trainable, view_of
from thinwire.pytorch.report import Report


class _Bucket(NamedTuple):
    compressed: Whole
    plain: AllReduce
    buffer: Tensor
    values: Buffer  # a view of the buffer, or None if they must be copied to the host
    # DDP reads its futures only after the last bucket's call, and that ends all exchanges. So
    # this one is complete from the start. On a GPU, that call makes autograd's stream wait.
    future: Future[Tensor]


class DDPHook(Hook):
    def __init__(
        self,
        model: DistributedDataParallel,
        codec: CodecLike | None,
        scaler: Any,
        optimizer: Any,
        sparse_codec: CodecLike | None,
    ) -> None:
        opened = torch_transport.open_transport(model.process_group, None, "register")
        self._transport = transport = cast(TorchTransport, opened.for_place(model.device))
        with FailTogether(transport, reveal=True):
            named = trainable(model.module)
            # DDP goes on exchanging parameters that were frozen after it wrapped them.
            expected = set(named.values())
            others = [each for each in model.parameters() if each not in expected]
            super().__init__(named, codec, others)
            self.follow(scaler, optimizer)
            ddp_model.check_supported(model, named, self._choice.applies_momentum)
            self._sparse_codec = row_codec(sparse_codec)
        options = {"sparse_codec": self._sparse_codec, **ddp_model.bucket_options(model)}
        agree(transport, self._settings() | options)
        machines = Group(transport).machines
        self._join([peers := Peers(transport, machines)], ends_early=transport.reaches_devices)
        everything = [*model._module_parameters, *ddp_model.shared_buffers(model)]
        self.ledger.count_start(equalise(transport, homes_of(machines), everything))
        if max(machines):
            self._allow_for_latency(model.device)
        self._extras = DDPExtras(model, peers, self.ledger)
        self._extras.take_over(model)
        self._indices = {id(parameter): i for i, parameter in enumerate(self._parameters)}
        sparse = [self._indices.get(id(each), -1) for each in ddp_model.sparse_tables(model)]
        self._choice.connect(self._engine, model.device, quantisations(machines), True, sparse)
        self._sizes = [real(each).numel() for each in named.values()] + [0] * len(others)
        self._buckets: dict[int, _Bucket] = {}
        self._started: list[tuple[_Bucket, Buffer]] = []  # in this step
        self._sparse: list[tuple[Tensor, Future[Tensor]]] = []
        self._gain = 1.0
        # The reducer holds this hook from C++, where the garbage collector would miss a cycle.
        self._model = weakref.proxy(model)
        ddp_model.install(model, self._on_bucket)
        self._usage: Report | None = None  # of the parameters, if DDP looks for unused ones
        self._awaits_usage = False
        if ddp_model.finds_unused(model) and transport.size > 1:
            me = weakref.proxy(self)
            self._usage = Report(self._engine, len(model.reducer._get_local_used_map()))
            self._reducers_group = ReducersGroup(model.process_group, lambda x: me._on_usage(x))
            model.reducer._update_process_group(self._reducers_group)

    def _whole(self, tensors: Sequence[int], dtype: DType) -> Whole:
        placed, start = [], 0
        for tensor in tensors:
            values = in_memory_order(self._parameters[tensor])
            placed.append(Placed(tensor, start, tuple(values.shape)))
            start += values.numel()
        return Whole(placed, dtype, self._sizes)

    def _describe(self) -> tuple[Sequence[Bundle], Sequence[View]]:
        views = [view_of(*each) for each in enumerate(self._parameters)]
        return [self._whole(range(len(views)), FLOAT32)], views

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_bucket(self, state: None, bucket: GradBucket) -> Future[Tensor]:
        buffer, index, is_last = bucket.buffer(), bucket.index(), bucket.is_last()
        if index == 0:
            refuse_capture(buffer.device, "thinwire's hook")
        with self._streams.beside(buffer.device):
            if index == 0:
                self._begin_step()
            if buffer.is_sparse:
                self._sparse.append((buffer, future := Future[Tensor]()))
            else:
                future = self._start(self._bucket_of(bucket, buffer, index))
            self._awaits_usage = is_last and self._usage is not None and self._sums_usage_next()
            if ends := is_last and not self._awaits_usage:
                self._end_step()
        if ends:
            self._streams.join()
        return future

    def _sums_usage_next(self) -> bool:
        """A static graph does so once, and earlier. Ranks without data use the model's group."""
        return not (self._model.static_graph or self._model._join_config.enable)

    def _on_usage(self, used: Tensor) -> bool:
        """End the step, if it waits for this. Mark the parameters that any rank has used."""
        if not (self._usage and self._awaits_usage):
            return False
        self._awaits_usage = False
        with self._streams.beside(self._model.device):
            self._usage.send(used.to(self._model.device), lambda mean: used.copy_(mean > 0))
            self._end_step()
        self._streams.join()
        return True

    def _begin_step(self) -> None:
        step, self._gain, self._started, self._sparse = self._next_step(), 1.0, [], []
        self._engine.begin(self._among_active(step) if self._model._join_config.enable else step)

    def _among_active(self, step: Step) -> Step:
        """A rank that has run out of data still owns values, but no longer steps its schedule."""
        self._extras.note_join()
        if np.any(step.weight_decay):
            raise ValueError(
                "under join(), 1-bit with Nesterov cannot keep its weight decay equal on all "
                "ranks; set weight_decay=0, or use another codec"
            )
        own = np.hstack([is_active := in_backward(), float(step.loss_scale), step.learning_rate])
        rows = np.frombuffer(self._transport.gather(own.tobytes())).reshape(-1, len(own))
        active = rows[rows[:, 0] == 1]
        if not self._model._divide_by_initial_world_size:
            self._gain = len(rows) / len(active)
        if is_active:
            return step
        return step._replace(loss_scale=active[0, 1], learning_rate=active[0, 2:])

    def _bucket_of(self, bucket: GradBucket, buffer: Tensor, index: int) -> _Bucket:
        """DDP rearranges its buckets after the first step."""
        known = self._buckets.get(index)
        if known is None or known.buffer is not buffer:
            tensors, flat = [self._indices[id(each)] for each in bucket.parameters()], real(buffer)
            if known and known.compressed.tensors == tensors:
                whole = known.compressed
            else:
                whole = self._whole(tensors, interop.as_dtype(flat.dtype))
            values = _values(buffer) if buffer.is_cpu or interop.stays(buffer) else None
            (future := Future[Tensor]()).set_result(buffer)
            known = _Bucket(whole, AllReduce(buffer.nbytes), buffer, values, future)
            self._buckets[index] = known
        return known

    def _start(self, bucket: _Bucket) -> Future[Tensor]:
        if not self._choice.compresses:
            self._engine.start(bucket.plain, values := real(bucket.buffer))
        else:
            if watch := self._choice.looking:
                watch.see(real(bucket.buffer).view(-1), bucket.compressed.placed)
            values = _values(bucket.buffer) if bucket.values is None else bucket.values
            self._engine.start(bucket.compressed, values)
        self._started.append((bucket, values))
        return bucket.future

    def _end_step(self) -> None:
        started, sparse, self._started, self._sparse = self._started, self._sparse, [], []
        for gradient, future in sparse:
            future.set_result(self._sparse_mean(gradient))
        watch = self._choice.looking
        for bucket, values in started:
            is_copy = type(values) is np.ndarray and bucket.values is None
            if is_copy or self._gain != 1 or (watch and watch.needs_means):
                self._engine.wait()
                flat = real(bucket.buffer).view(-1)
                if is_copy:
                    flat.copy_(interop.as_tensor(values))
                if watch:
                    watch.see_mean(flat, bucket.compressed.placed)
                flat.mul_(self._gain)
        self._finish_step()

    def _sparse_mean(self, gradient: Tensor) -> Tensor:
        # An empty gradient may have any number of sparse axes.
        ids = gradient._indices()[0].unsqueeze(1)
        rows = gradient._values().reshape(len(ids), *gradient.shape[1:])
        coords, values = self._engine.sparse_mean(
            interop.as_numpy(ids), interop.as_numpy(rows), self._sparse_codec
        )
        if self._gain != 1:
            values *= self._gain
        ids, rows = interop.like(coords, ids).T, interop.like(values, rows)
        return torch.sparse_coo_tensor(
            ids, rows, gradient.shape, is_coalesced=True, check_invariants=False
        )


def _values(buffer: Tensor) -> Buffer:
    return interop.as_buffer(real(buffer).view(-1))
