"""Trickle's kernels give the CPU's bits, so machines of both kinds hold one shared point."""

import contextlib

import numpy as np
import pytest
import torch
from support import ddp
from support.gpu import MARKS, PLACE, assert_same_values, gpu_path, on_gpu
from support.ranks import run_ranks
from support.trickle import COUNTS, landing_case, layout_for, leads

from thinwire._kernels.devices import HOST, device_of
from thinwire._kernels.dtypes import BFLOAT16, BYTE, FLOAT32, FLOAT64
from thinwire._kernels.layout import SOURCE
from thinwire.codecs.ternary import Ternary

pytestmark = MARKS


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16, FLOAT64], ids=str)
@pytest.mark.parametrize("spoilt", [False, True])
def test_landing(dtype, spoilt):
    arrays = landing_case(dtype, 2100, spoilt)
    tensors = [*map(on_gpu, arrays)]
    measured, wanted = on_gpu(arrays[3]), arrays[3].copy()
    finite = device_of(measured).land(*tensors[:2], None, measured, tensors[4], 1)
    assert finite.all() == HOST.land(*arrays[:2], None, wanted, arrays[4], 1)
    assert_same_values(measured, wanted)
    assert device_of(tensors[0]).land(*tensors, 1).all() == HOST.land(*arrays, 1)
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_same_values(tensor, array)


@pytest.mark.parametrize("scale", [2, 1e5])
def test_ternary_payloads(scale):
    codec = Ternary(scale)
    layout = layout_for(codec, COUNTS)
    payloads, mean = np.zeros((2, layout.nbytes), BYTE), np.empty(layout.count, FLOAT32)
    theirs, their_mean = on_gpu(payloads), on_gpu(mean)
    for seed in range(2):
        codec.encode(leads(seed), layout, payloads[seed], 0)
        codec.encode(on_gpu(leads(seed)), layout, theirs[seed], 0)
    assert_same_values(theirs, payloads)
    codec.decode(payloads, np.ones(2, SOURCE), layout, mean)
    codec.decode(theirs, np.ones(2, SOURCE), layout, their_mean)
    assert_same_values(their_mean, mean)


def test_a_gpu_and_a_cpu_train_together():
    def train(rank):
        place = "cpu" if rank else PLACE
        with contextlib.nullcontext() if rank else gpu_path():
            model, hook = ddp.hooked(
                ddp.mlp(40, 30).to(place), "trickle:0.5,every=1", init_sync=False
            )
            before, optimizer = ddp.weights(model), torch.optim.SGD(model.parameters(), 0.1)
            ddp.train(model, optimizer, range(3), lambda step: ddp.batch(step).to(place))
            hook.sync()
        assert not torch.equal(ddp.weights(model), before)
        ddp.assert_same_on_all_ranks(ddp.weights(model).cpu())

    run_ranks(train, 2)
