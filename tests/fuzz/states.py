"""Mutated checkpoints: each raises `ValueError` and changes nothing, or loads and trains on."""

import copy
import math

import numpy as np
import torch
import torch.distributed as dist
from support import ddp
from support.codecs import MAIN_CODECS, normal
from torch.nn.parallel import DistributedDataParallel

import thinwire as tw

_NUMBERS = [0, -1, 1, 2**31, 2**63, 2**64, 10**400, 0.5, 5e-324, 1e308, -1e38, math.inf, math.nan]
_OTHERS = [None, True, "", "1", "residual", b"1", 1j, (), [], [[]], [None], {}, {None: None}]
_OTHERS += [np.ones(3), np.array(["a"]), np.array([None]), torch.ones(()), torch.ones(2, 2)]
_TENSOR_CHANGES = [
    lambda x: x[:-1],
    lambda x: x[:0],
    lambda x: x[None],
    lambda x: x.repeat(2),
    lambda x: x.repeat(2)[::2],
    lambda x: x * math.nan,
    lambda x: x.sign() * 3e38,
    lambda x: x.double() * 1e300,
    lambda x: x.clone().requires_grad_(),
    lambda x: x.to_sparse(),
    lambda x: x.to("meta"),
    lambda x: x.tolist(),
    lambda x: x.numpy().astype(">f4"),
    *(lambda x, to=to: x.to(to) for to in (torch.bfloat16, torch.int8, torch.bool, torch.cfloat)),
]


def _mutated(value, draw):
    """A copy of `value` with one change, most often to a leaf."""
    if isinstance(value, tuple) and draw.random() < 0.95:
        return (_mutated(value[0], draw),)
    if isinstance(value, dict | list) and value and draw.random() < 0.95:
        value = copy.copy(value)
        keys = list(value) if isinstance(value, dict) else range(len(value))
        weights = [10 if key in ("carried", "tensors", "state", "choices") else 1 for key in keys]
        [key], kind = draw.choices(keys, weights), draw.random()
        if kind < 0.9:
            value[key] = _mutated(value[key], draw)
        elif kind < 0.95:
            del value[key]
        elif isinstance(value, list):
            value.append(value[key])
        else:
            value[draw.choice((None, 1, "other"))] = value[key]
        return value
    if isinstance(value, np.ndarray | torch.Tensor) and draw.random() < 0.8:
        return draw.choice(_TENSOR_CHANGES)(torch.as_tensor(value))
    return draw.choice(draw.choice((_NUMBERS, _OTHERS)))


def _equal(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return np.array_equal(a, b) if isinstance(a, np.ndarray | torch.Tensor) else a == b


def _loads(owner, saved, draw, **options):
    """Whether `owner` accepts a mutation of `saved`, which is the state that it holds."""
    try:
        owner.load_state_dict(_mutated(saved, draw), **options)
    except ValueError:
        assert _equal(owner.state_dict(), saved)
        return False
    return True


def _stateful_codecs(quick):
    codecs = [] if quick else [tw.codec(str(codec)) for codec in MAIN_CODECS]
    with_feedback = [tw.ErrorFeedback(c) if isinstance(c, tw.Codec) else c for c in codecs]
    return [tw.codec(f"{ddp.STATEFUL},momentum=0.9"), *with_feedback]


def codec_states(quick):
    x, cases = normal((9, 35)), []
    for codec in _stateful_codecs(quick):
        tw.encode(x, codec, 0, key="x")
        cases.append((codec, codec.state_dict()))

    def try_case(draw):
        codec, saved = draw.choice(cases)
        if not _loads(codec, saved, draw):
            return "refused"
        try:
            assert tw.decode(tw.encode(x, codec, 0, key="x")).shape == x.shape
            codec.state_dict()
        except ValueError as error:
            if "its own key" not in str(error):  # the state is for another shape
                raise
        codec.load_state_dict(saved)
        return "loaded"

    return try_case


def hook_states(quick):
    """Runs on every rank of a process group."""
    cases = []
    for codec in None, *([] if quick else ["auto"]), *_stateful_codecs(quick):
        model = DistributedDataParallel(ddp.mlp(40, 30))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.01)
        hook = tw.register(model, codec, optimizer=optimizer, scaler=False)
        ddp.train(model, optimizer, range(2))
        optimizer.zero_grad()
        if codec == "auto":  # it has not chosen yet
            hook.load_state_dict(hook.state_dict() | {"choices": ({"auto": [[1, True, 1e6]]},)})
        cases.append((model, optimizer, hook, hook.state_dict()))
    batch = ddp.batch(2)

    def try_case(draw):
        model, optimizer, hook, saved = draw.choice(cases)
        loaded = torch.tensor([_loads(hook, saved, draw, strict=draw.random() < 0.8)])
        on_all = loaded.clone()
        dist.all_reduce(on_all, dist.ReduceOp.MIN)
        if on_all:
            ddp.loss_of(model(batch)).backward()
            optimizer.zero_grad()  # so the step leaves the weights as the next case needs them
            optimizer.step()
            hook.state_dict()
        if loaded:
            hook.load_state_dict(saved)
        return "loaded" if on_all else "refused"

    return try_case
