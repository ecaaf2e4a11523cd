import os
import subprocess
import sys

import pytest
from support.ranks import PATIENCE

from thinwire.harness.network import Machine, this_machine
from thinwire.harness.ranks import RankError, run_ranks


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)rank 1 failed.*ValueError: out of luck"),
        ("die", r"rank 1 was stopped \(Kill"),
    ],
)
def test_the_error_names_the_rank_that_failed_and_not_its_stranded_peer(how, message):
    with (
        run_ranks([this_machine()] * 2, "support.cli:fail_on_rank_1", how) as reports,
        pytest.raises(RankError, match=message),
    ):
        list(reports)


def test_a_rank_that_cannot_start_shows_its_output():
    machine = Machine(["sh", "-c", "echo no way in >&2; exit 3"], "lo")
    with (
        run_ranks([machine], "support.cli:fail_on_rank_1", "raise") as reports,
        pytest.raises(RankError, match="rank 0 exited with 3\nno way in"),
    ):
        list(reports)


_KILLED_PARENT = """
import os, sys, time
from thinwire.harness.network import Machine, this_machine
from thinwire.harness.ranks import run_ranks

# The rank keeps this process's output open for as long as it lives.
enter = ["sh", "-c", f'exec "$@" 9>/proc/{os.getpid()}/fd/1', "sh"]
with run_ranks([Machine(enter, this_machine().interface)], "support.cli:hold_the_gil") as reports:
    next(reports)
    time.sleep(0.2)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reaches a pipe through /proc")
def test_a_rank_that_holds_the_gil_does_not_outlive_a_killed_parent():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _KILLED_PARENT]
    ended = subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=PATIENCE)
    assert ended.returncode == -9
