"""Ranks that die or raise, and long runs."""

import gc
import os
import random
import signal
import sys
import time
import tracemalloc
from datetime import timedelta

import pytest
import torch
from support import ddp
from support.ranks import RankDied, run_ranks

import thinwire as tw


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise ArithmeticError


@pytest.mark.parametrize("codec", ddp.BOTH_KINDS)
@pytest.mark.parametrize(("fault", "outcome"), [(kill, RankDied), (fail, ArithmeticError)])
def test_a_fault_in_mid_step_ends_every_rank(fault, outcome, codec, tmp_path):
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(), codec, bucket_cap_mb=0.01)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        ddp.train(model, optimizer, range(2))
        (tmp_path / f"rank {rank} is ready").touch()
        while len(list(tmp_path.iterdir())) < 3:
            time.sleep(0.02)
        if rank == 1:
            model.module[0].weight.register_hook(lambda _: fault())
        else:
            hook._transport._timeout = timedelta(seconds=2)  # only now, as compiling is slow
        ddp.train(model, optimizer, range(2, 4))

    results = run_ranks(check, 3, raising=False)
    assert list(map(type, results)) == [tw.PeerError, outcome, tw.PeerError]


def bytes_held():
    # PyTorch makes a new string for each lookup of some attributes, and the interpreter's method
    # cache keeps up to 4,096 of them, depending on their addresses.
    sys._clear_type_cache()
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


@pytest.mark.parametrize("codec", ddp.BOTH_KINDS)
def test_a_long_run_with_uneven_delays_stays_in_step_and_does_not_grow(codec):
    def check(rank):
        model, hook = ddp.hooked(ddp.mlp(40, 40, 40, 40), codec, bucket_cap_mb=0.005)
        optimizer, delays = torch.optim.SGD(model.parameters(), 0.1), random.Random(rank)
        start = hook._transport.start_shortened

        def slow_start(*buffers):
            time.sleep(0.005 * (delays.random() < 0.01))
            return start(*buffers)

        hook._transport.start_shortened = slow_start
        ddp.train(model, optimizer, range(300))
        tracemalloc.start()
        ddp.train(model, optimizer, range(100))  # now whatever a step replaces is traced
        before = bytes_held()
        ddp.train(model, optimizer, range(500))
        assert bytes_held() - before < 4 * 500  # half of what one pointer a step would take
        ddp.assert_same_on_all_ranks(ddp.weights(model))

    run_ranks(check, 3)
