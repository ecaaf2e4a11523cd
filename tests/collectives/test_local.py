import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import thinwire as tw


def test_results_come_by_rank():
    assert tw.run_local(lambda group: (group.rank, group.size), 3) == [(0, 3), (1, 3), (2, 3)]


def test_the_cause_is_raised_rather_than_its_consequences():
    with pytest.raises(ZeroDivisionError) as caught:
        tw.run_local(lambda group: group.sum(1 / (group.rank - 2)), 4)
    assert caught.value.__notes__ == ["raised on rank 2 of 4"]


def test_a_stuck_rank_does_not_hide_the_timeout():
    release = threading.Event()
    with pytest.raises(tw.PeerError, match=r"rank 1 did not answer within 0\.1 s"):
        tw.run_local(lambda group: release.wait() if group.rank else group.sum(1), 2, timeout=0.1)
    release.set()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": 0}, "workers must be"),
        ({"workers": 2, "machines": [0]}, "machines has 1 entries"),
        ({"workers": 2, "timeout": 0}, "timeout must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        tw.run_local(print, **arguments)


def test_neither_torch_nor_mpi_is_loaded():
    program = """
import sys, thinwire as tw
assert tw.run_local(lambda group: group.sum([1.0])[0], 2) == [2, 2]
assert not {"torch", "mpi4py"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("weight", [None, 1])
def test_a_group_lets_go_of_arrays_that_its_ranks_read_in_place(weight):
    def check(group):
        x = np.arange(1.0, 100_000)
        result = group.mean(x, weight=weight)
        with pytest.raises(tw.PeerError, match="disagree on shape"):
            group.sum(x[group.rank :])
        held = [*map(weakref.ref, (x, result))]
        del x, result
        group.sum(0)
        gc.collect()
        return [each() for each in held]

    assert tw.run_local(check, 2) == [[None, None]] * 2
