"""Giving all ranks one rank's tensors, by sending only those that differ."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.utils as ddp_utilities
import xxhash
from torch import Tensor

from thinwire._kernels.dtypes import BYTE, Array
from thinwire.collectives import torch_transport
from thinwire.collectives.agreement import agree_and_share
from thinwire.collectives.digests import digests_of
from thinwire.collectives.group import Group
from thinwire.collectives.mean import homes_of
from thinwire.collectives.transport import Transport
from thinwire.private_names import private

_BATCH_BYTES = 1 << 26  # each takes a round trip, and that much memory

# Bytes that were sent while a model was wrapped, until a hook on the process group counts them.
unclaimed: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def has_own_bytes(tensor: Tensor) -> bool:
    """Sparse tensors do not, nor do subclasses that only stand for other tensors."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)
    return is_plain and is_dense


def bytes_of(tensor: Tensor) -> Array:
    """Of any dtype, in row-major order and on the host."""
    values = tensor.detach().as_subclass(Tensor).resolve_conj().resolve_neg().cpu()
    # A tensor of one value counts as contiguous whatever its stride, but cannot then be viewed.
    return values.contiguous().as_strided([values.numel()], [1]).view(torch.uint8).numpy()


def as_tensor_like(data: Array, tensor: Tensor) -> Tensor:
    """Undo `bytes_of`."""
    return torch.from_numpy(data.copy()).view(tensor.dtype).view(tensor.shape)


def spread(transport: Transport, homes: Sequence[Sequence[int]], message: Array) -> int:
    """Fill `message` with that of the first of all `homes`' ranks; return the bytes sent afar.

    It crosses to each machine once. Only those ranks take part.
    """
    for ranks in [each[0] for each in homes], *homes:
        if transport.rank == ranks[0]:
            transport.swap(dict.fromkeys(ranks[1:], message), {})
        elif transport.rank in ranks:
            transport.swap({}, {ranks[0]: message})
    return message.nbytes * (len(homes) - 1) * (transport.rank == homes[0][0])


def equalise(
    transport: Transport, homes: Sequence[Sequence[int]], tensors: Iterable[Tensor], source: int = 0
) -> int:
    """`homes` lists the ranks of each machine. Return the bytes that this rank sent to others."""
    tensors = [each for each in tensors if has_own_bytes(each) and each.numel()]
    digests = digests_of(map(bytes_of, tensors))
    kinds = [f"{each.dtype} {[*each.shape]}" for each in tensors]
    terms = {"call": "comparing the ranks' weights", "parameters and buffers": kinds}
    wholes = agree_and_share(transport, terms, xxhash.xxh3_64_digest(digests))
    if (wholes == wholes[0]).all():
        return 0
    rows = np.frombuffer(transport.gather(digests), np.uint64).reshape(transport.size, -1)
    differs, sent = rows != rows[source], 0
    at_source = [source, *(r for home in homes if source in home for r in home if r != source)]
    others = [home for home in homes if source not in home]
    by_needs: dict[bytes, list[Sequence[int]]] = {differs[at_source].any(0).tobytes(): [at_source]}
    for home in others:
        by_needs.setdefault(differs[[*home]].any(0).tobytes(), [[source]]).append(home)
    for needs, needy in by_needs.items():
        if any(transport.rank in home for home in needy):
            for batch in _in_batches(itertools.compress(tensors, needs)):
                sent += _send(transport, needy, batch)
    return sent


def _in_batches(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    tensors = [*tensors]
    ends = itertools.accumulate(each.nbytes for each in tensors)
    numbered = zip((end // _BATCH_BYTES for end in ends), tensors, strict=True)
    for _, batch in itertools.groupby(numbered, key=lambda pair: pair[0]):
        yield [tensor for _, tensor in batch]


def _send(transport: Transport, homes: Sequence[Sequence[int]], tensors: list[Tensor]) -> int:
    if transport.rank == homes[0][0]:
        return spread(transport, homes, np.concatenate([*map(bytes_of, tensors)]))
    ends = np.cumsum([each.nbytes for each in tensors])
    spread(transport, homes, message := np.empty(ends[-1], BYTE))
    for tensor, part in zip(tensors, np.split(message, ends[:-1]), strict=True):
        tensor.data.copy_(as_tensor_like(part, tensor))
    return 0


@contextlib.contextmanager
def sending_only_differences() -> Iterator[None]:
    """In here DDP's broadcast of a whole model has the same result, from fewer bytes."""
    broadcast = private(ddp_utilities, "_sync_params_and_buffers")

    def send_differences(group: dist.ProcessGroup, tensors: list[Tensor], *options: int) -> None:
        # Inside one machine, hashing would take longer than the broadcast.
        if tensors and group.size() > 1:
            transport = torch_transport.open_transport(group, None, "register")
            transport = transport.for_place(tensors[0].device)
            if max(machines := Group(transport).machines):
                sent = equalise(transport, homes_of(machines), tensors, source=options[1])
                unclaimed[group] = unclaimed.get(group, 0) + sent
                tensors = [each for each in tensors if not has_own_bytes(each)]
        broadcast(group, tensors, *options)

    vars(ddp_utilities)["_sync_params_and_buffers"] = send_differences
    try:
        yield
    finally:
        vars(ddp_utilities)["_sync_params_and_buffers"] = broadcast
