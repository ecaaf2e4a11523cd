import os
import subprocess
import sys

import pytest
from support.ranks import run_ranks

import thinwire as tw
from thinwire._kernels.cpu import pool
from thinwire.collectives import machines


def test_machines_are_numbered_by_first_appearance():
    layout = ["b", "a", "b", 7]
    assert tw.run_local(lambda group: group.machines, 4, machines=layout) == [(0, 1, 0, 2)] * 4


def test_threads_do_not_divide_the_cores():
    before = pool.thread_count()
    tw.run_local(lambda group: group.machines, 4)
    assert pool.thread_count() == before


def test_named_machines_still_share_the_hosts_cores():
    def run(rank):
        os.environ["THINWIRE_MACHINE"] = ["left", "right", " left "][rank]
        return tw.Group.torch().machines, pool._local_ranks

    assert run_ranks(run, 3) == [((0, 1, 0), 3)] * 3


def test_a_network_namespace_is_another_machine_on_the_same_host():
    if sys.platform != "linux" or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs user namespaces")
    program = "from thinwire.collectives import machines; print(machines.whereabouts())"
    printed = subprocess.check_output(["unshare", "-rn", sys.executable, "-c", program], text=True)
    host, network, _ = machines.whereabouts()
    assert repr(host) in printed
    assert repr(network) not in printed


def test_machines_are_found_once_for_all_splits():
    def run(group):
        view = group.with_split("column")
        assert group.machines == (0, 0)
        return group.rank or view.machines

    assert tw.run_local(run, 2) == [(0, 0), 1]
