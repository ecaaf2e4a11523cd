"""Settings that save a test process time, and change no result."""

import contextlib
import gc
import os


def economise():
    """Call this before heavy imports, and before any thread starts."""
    # At the default of 700, the collector takes a seventh of the time of imports and compilation.
    gc.set_threshold(100_000)
    # With more ranks than cores, a gloo thread that wakes preempts the holder of the lock that it
    # then spins on: 40% of a small step's CPU time. Children inherit this. Only Linux has it.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
