"""Sums over earlier programs, for more of them than the interpreter has time to give a codec."""

import numpy as np
import pytest
from support.gpu import MARKS, on_gpu

tl = pytest.importorskip("triton.language")

from thinwire._kernels.gpu.kernel import Kernel  # noqa: E402
from thinwire._kernels.gpu.sparse_values import record, sum_before, tally_size  # noqa: E402

pytestmark = MARKS


@Kernel
def enter(tally: tl.tensor, jobs: tl.tensor, counts: tl.tensor):
    record(tally, tl.load(jobs + tl.program_id(0)), tl.load(counts + tl.program_id(0)))


@Kernel
def add_up(tally: tl.tensor, spans: tl.tensor, sums: tl.tensor):
    first, end = tl.load(spans + 2 * tl.program_id(0)), tl.load(spans + 2 * tl.program_id(0) + 1)
    tl.store(sums + tl.program_id(0), sum_before(tally, end, end - first))


def test_any_span_of_jobs_adds_up():
    jobs = np.array([0, 1, 255, 256, 257, 700, 65_535, 65_536, 70_000])
    counts, tally = 3 ** np.arange(len(jobs)), on_gpu(np.zeros(tally_size(70_001), np.int64))
    spans = [(first, end) for first in jobs for end in jobs if first <= end]
    sums = on_gpu(np.full(len(spans), -1))
    enter(len(jobs), tally, on_gpu(jobs), on_gpu(counts))
    add_up(len(spans), tally, on_gpu(spans), sums)
    assert sums.tolist() == [counts[(first <= jobs) & (jobs < end)].sum() for first, end in spans]
