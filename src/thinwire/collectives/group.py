"""The public face of the collectives."""

import copy
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from thinwire import extras
from thinwire._kernels.capture import refuse_capture
from thinwire.arrays.integers import whole_number
from thinwire.arrays.interop import is_tensor
from thinwire.arrays.uncompiled import uncompiled
from thinwire.codecs.models.model import is_model, places_in
from thinwire.codecs.reuse import carries_on, parsed
from thinwire.codecs.wrappers import CodecLike
from thinwire.collectives import aggregators, labels
from thinwire.collectives.agreement import FailTogether, agree
from thinwire.collectives.array_mean import ArrayMean
from thinwire.collectives.machines import find_machines
from thinwire.collectives.sparse_mean import checked_sparse_mean
from thinwire.collectives.transport import Alone, Transport

_SPLITS = ("row", "column", "vertical")


class Group:
    """Ranks that compute together. Get one from `Group.torch`, `Group.mpi` or `run_local`.

    All ranks must make the same calls in the same order. If they do not, or if one fails, the
    others raise `PeerError`. A group serves one thread at a time.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._machines: list[int] = []  # shared with the groups that `with_split` makes
        self._mean = ArrayMean(transport)
        self._codecs: dict[str, CodecLike] = {}
        self._samples = transport  # reaches the ranks that hold other samples
        self._label_rank: int | None = None

    @classmethod
    def torch(cls, process_group: Any = None, *, timeout: float | None = None) -> Self:
        """The ranks of a torch.distributed process group (gloo or NCCL), by default all.

        Every member must call this. `timeout`, in seconds, replaces the process group's own.
        """
        extras.require("torch", "Group.torch")
        from thinwire.collectives.torch_transport import open_transport

        return cls(open_transport(process_group, timeout))

    @classmethod
    def mpi(cls, comm: Any = None, *, timeout: float | None = None) -> Self:
        """The ranks of an mpi4py communicator, by default `COMM_WORLD`.

        Every member must call this. A rank waits up to `timeout` seconds for its peers.
        """
        extras.require("mpi4py", "Group.mpi")
        from thinwire.collectives.mpi_transport import MpiTransport

        return cls(MpiTransport(comm, timeout))

    @property
    def rank(self) -> int:
        """This rank's number within the group, from 0."""
        return self.transport.rank

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.transport.size

    @property
    def machines(self) -> tuple[int, ...]:
        """Each rank's machine, numbered in order of first appearance. The first use is collective.

        A machine is a host and a network namespace, or the name in `THINWIRE_MACHINE`.
        """
        return self._machines_for("machines")

    def _machines_for(self, call: str) -> tuple[int, ...]:
        if not self._machines:
            self._machines.extend(find_machines(self.transport, call))
        return tuple(self._machines)

    def _transport_for(self, x: Any) -> Transport:
        """This also tells NCCL which GPU to use, even for the messages that come before `x`."""
        if is_tensor(x):
            return self.transport.for_place(x.device)
        if not self._machines and self.transport.reaches_devices and is_model(x):
            for place in places_in(x):
                self.transport.for_place(place)
        return self.transport

    def _kept(self, spec: CodecLike | None) -> CodecLike | None:
        """The codec that a string or dict names: the same object each time, if that matters."""
        if spec is None or not isinstance(spec, str | Mapping):
            return spec
        if (codec := self._codecs.get(repr(spec))) is None:
            with FailTogether(self.transport):
                codec = parsed(spec)
            if carries_on(codec):
                self._codecs[repr(spec)] = codec
        return codec

    @uncompiled
    def mean(
        self,
        x: Any,
        codec: CodecLike | None = None,
        *,
        weight: float | None = None,
        seed: int | None = None,
        key: object = None,
    ) -> Any:
        """The mean of `x` over all ranks, with the same bits on each; integers give float64.

        `x` may also be a whole model, as for `encode`. Its integers keep their dtype, and are
        rounded. With a `weight`, which all ranks must then give, each counts that much.

        A rank sends about two payloads of `codec` at most, however many ranks there are. `seed`
        and `key` are as for `encode`. The group keeps the state of a codec given as a string.
        """
        if is_tensor(x):
            refuse_capture(x.device, "Group.mean")
        preferred = self._transport_for(x)
        if threading.current_thread() is not threading.main_thread():
            preferred = self.transport  # NCCL has no tags to keep this group apart from the others
        preferred.expect_messages(machines := self._machines_for("mean"))
        return self._mean(preferred, machines, x, self._kept(codec), seed, key, weight)

    @uncompiled
    def sparse_mean(
        self, coords: Any, values: Any, codec: CodecLike | None = None, *, seed: int | None = None
    ) -> tuple[Any, Any]:
        """The mean of sparse arrays, as ordered `(coords, values)` with no repeats.

        `coords` has shape `(nnz, rank)` and `values` has shape `(nnz, ...)`, where `nnz` is each
        rank's own and may be 0. Repeated coordinates add up, and absent ones count as zero.
        Floats keep their dtype, and integers give float64. A stateless `codec` compresses values.
        """
        self._transport_for(values)
        return checked_sparse_mean(self.transport, coords, values, self._kept(codec), seed)

    @uncompiled
    def sum(self, x: Any) -> Any:
        """The element-wise sum of `x` over ranks; under a column or vertical split, the local `x`.

        Floats are added in float64. Booleans and integers give int64, except that uint64 stays;
        an array whose sum does not fit raises `OverflowError` on every rank.
        """
        self._transport_for(x)
        return aggregators.aggregate(self._samples, "sum", x)

    @uncompiled
    def max(self, x: Any) -> Any:
        """The element-wise maximum, in which NaN wins; under a column or vertical split, `x`."""
        self._transport_for(x)
        return aggregators.aggregate(self._samples, "max", x)

    @uncompiled
    def ratio(self, dividend: Any, divisor: Any) -> Any:
        """`group.sum(dividend) / group.sum(divisor)` in float64, NaN unless the latter is > 0."""
        self._transport_for(dividend if is_tensor(dividend) else divisor)
        return aggregators.ratio(self._samples, dividend, divisor)

    def with_split(self, split: str, label_rank: int = 0) -> Self:
        """These ranks, with their data divided in another way. All ranks must call this.

        Under "row", the default, ranks hold different samples. Under "column" they hold different
        features of the same samples, so `sum`, `max` and `ratio` have nothing to exchange.
        "vertical" is "column" with the labels confined to `label_rank`.
        """
        with FailTogether(self.transport):
            if (name := str(split).strip().lower()) not in _SPLITS:
                raise ValueError(f"split must be one of {', '.join(_SPLITS)}, not {split!r}")
            label_rank = whole_number(label_rank, "label_rank", 0, self.size - 1)
        holder = label_rank if name == "vertical" else None
        agree(self.transport, {"call": "with_split", "split": name, "label_rank": holder})
        group = copy.copy(self)
        group._samples = self.transport if name == "row" else Alone()
        group._label_rank = holder
        return group

    @property
    def should_have_labels(self) -> bool:
        """Whether this rank holds labels: all do, except under a vertical split."""
        return self._label_rank in (None, self.rank)

    @uncompiled
    def apply_with_labels(self, fn: Callable[[], Any], *, reveal_error: bool = False) -> Any:
        """The result of `fn()`, which under a vertical split only the label holder calls.

        It may return arrays, tensors, numbers, text and bytes, alone or in tuples, lists and dicts.
        If it raises, the other ranks get a `PeerError` with the exception's type. The message
        could give labels away, so they see that only if the holder passes `reveal_error`.
        """
        if self._label_rank is None:
            return fn()
        return labels.apply_on(self.transport, self._label_rank, fn, reveal_error)
