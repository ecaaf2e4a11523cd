import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.codecs import normal

import thinwire as tw
from thinwire._kernels.cpu import pool


@pytest.fixture(autouse=True)
def three_threads():
    tw.set_threads(3)
    yield
    tw.set_threads(None)


def test_large_jobs_run_on_all_threads_at_once_and_small_ones_on_the_caller():
    together = threading.Barrier(3, timeout=30)
    ranges = pool.run(lambda *span: (together.wait(), span)[1], 10, 1 << 30)
    assert ranges == [(0, 3), (3, 6), (6, 10)]
    assert pool.run(lambda *span: threading.get_ident(), 10, 1000) == [threading.get_ident()]


def test_an_error_on_any_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        pool.run(lambda first, last: 1 / (10 - last), 10, 1 << 30)


def test_many_callers_at_once():
    x = normal(2**20)
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(lambda i: bytes(tw.encode(x, "rotated", i % 2)), range(32)))
    assert results == [bytes(tw.encode(x, "rotated", seed)) for seed in (0, 1)] * 16


def test_a_forked_child_gets_its_own_threads():
    x = normal(2**20)
    expected = bytes(tw.encode(x, "rotated", 0))
    if (child := os.fork()) == 0:
        try:
            together = threading.Barrier(3, timeout=30)
            pool.run(lambda *span: together.wait(), 3, 1 << 30)
            os._exit(bytes(tw.encode(x, "rotated", 0)) != expected)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_ranks_on_one_machine_share_its_cores(monkeypatch):
    tw.set_threads(None)
    monkeypatch.setattr(pool, "_cores", 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr(pool, "_local_ranks", 1)
    assert pool.thread_count() == 16
    pool.share_machine(5)
    assert pool.thread_count() == 3
    with pytest.raises(ValueError, match="at least 1"):
        tw.set_threads(0)


def test_short_calls_shared_with_lingering_threads_stay_right():
    def sums(offset):
        x = np.arange(offset, offset + 2**19, dtype=np.int64).reshape(-1, 64)
        expected = x.sum(axis=1)
        return all((tw.reduce(x, "sum", axis=1) == expected).all() for _ in range(300))

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(sums, range(3)))
    if (child := os.fork()) == 0:
        os._exit(not sums(5))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("place", [0, 2**19, -1])
def test_a_flag_from_any_thread_reaches_the_caller(place):
    x, codec = normal(2**20), tw.ErrorFeedback(tw.Cast("float16"))
    tw.encode(x, codec, key="x")
    residual = codec.residual("x")
    assert residual.any()
    x[place] = 1e6  # finite, until it is decoded
    tw.encode(x, codec, key="x")
    np.testing.assert_array_equal(codec.residual("x"), residual)
