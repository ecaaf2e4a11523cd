import pytest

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
