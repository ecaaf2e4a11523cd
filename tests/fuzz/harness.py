"""Running numbered cases, each repeatable on its own, and capping what they may use."""

import faulthandler
import gc
import random
import resource
import signal
import warnings
from collections import Counter

import numba

MOST_BYTES = 2**31
MOST_SECONDS = 60  # for one case, which may have to compile
# About twice what exists. A kernel per value of some setting would pass it many times over.
MOST_KERNELS = 500


def run(try_case, numbers, seed=0):
    """Count the outcomes of these cases."""
    with warnings.catch_warnings(action="error"):
        return Counter(try_case(random.Random(f"{seed} {number}")) for number in numbers)


def capped(numbers):
    """Yield `numbers`, in a process that fails or dies if a case takes too much of anything."""
    assert numba.config.BOUNDSCHECK, "set NUMBA_BOUNDSCHECK=1"
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    for number in numbers:
        signal.alarm(MOST_SECONDS)
        yield number
        if number % 20_000 == 0 or number == numbers[-1]:
            assert count_kernels() <= MOST_KERNELS, "input causes compilation without bound"


def count_kernels():
    """How many this process has compiled or loaded."""
    dispatchers = (
        each for each in gc.get_objects() if type(each) is numba.core.registry.CPUDispatcher
    )
    return sum(not each._can_compile for each in dispatchers)
