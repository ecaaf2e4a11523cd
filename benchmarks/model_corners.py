"""The cases of `corners` for whole models. Each gives thinwire's call, and then its peers."""

import io
import math
from functools import partial

import numpy as np
import torch

import thinwire as tw

CLIENTS = 4


def state_of(matrix, dtype=torch.float32):
    """Larger models have more tensors, and larger ones."""
    parts = torch.from_numpy(matrix).chunk(math.isqrt(len(matrix)) // 2)
    return {f"layer.{i}.weight": each.to(dtype, copy=True) for i, each in enumerate(parts)}


def _saved(state):
    torch.save(state, stream := io.BytesIO())
    return stream.getvalue()


def whole_calls(direction, codec, matrix):
    """To bytes and back. The peer casts if thinwire does, and has `torch.save` for a format."""
    state, out = state_of(matrix), state_of(matrix)
    dtype = torch.bfloat16 if codec == "cast" else torch.float32
    stored, saved = bytes(tw.encode(state, codec)), _saved(state_of(matrix, dtype))
    if direction == "encode":
        yield lambda: bytes(tw.encode(state, codec))
        yield lambda: _saved({name: each.to(dtype) for name, each in state.items()})
    else:
        yield partial(tw.decode, stored, out)
        yield lambda: [out[n].copy_(each) for n, each in torch.load(io.BytesIO(saved)).items()]


def difference_calls(direction, matrix):
    """Of bfloat16 weights, 1% of which move a little. The peer sends indices and values."""
    moved = matrix * np.where(np.random.default_rng(0).random(matrix.shape) < 0.01, 1.01, 1)
    old, new, out = (state_of(each, torch.bfloat16) for each in (matrix, moved, matrix))
    olds, news, outs = (
        [each.view(-1).view(torch.int16).numpy() for each in state.values()]
        for state in (old, new, out)
    )

    def send():
        return [(at := np.flatnonzero(a != b), b[at]) for a, b in zip(olds, news, strict=True)]

    def receive(update):
        for (at, values), base, own in zip(update, olds, outs, strict=True):
            own[:] = base
            own[at] = values

    if direction == "encode":
        yield lambda: bytes(tw.encode(new, "exact", base=old))
        yield send
    else:
        yield partial(tw.decode, bytes(tw.encode(new, "exact", base=old)), out, base=old)
        yield partial(receive, send())


def server_calls(matrix):
    """The weighted mean of clients' stored differences in bfloat16."""
    old, new = state_of(matrix), state_of(matrix * 1.01)
    stored = bytes(tw.encode(new, "cast", base=old))
    saved = _saved({name: (new[name] - old[name]).bfloat16() for name in old})

    def with_thinwire():
        mean = tw.PacketMean(old)
        for _ in range(CLIENTS):
            mean.add(stored, 3)
        return mean.result()

    def by_hand():
        mean = {name: each.clone() for name, each in old.items()}
        for _ in range(CLIENTS):
            for name, change in torch.load(io.BytesIO(saved)).items():
                mean[name].add_(change, alpha=1 / CLIENTS)
        return mean

    yield from (with_thinwire, by_hand)
