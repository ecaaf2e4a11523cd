"""One suite over every transport. A launch runs all the cases in `support.group_cases`."""

import functools

import pytest
from support import group_cases
from support.launchers import LAUNCHERS

SIZES = {"threads": (1, 2, 3, 5), "gloo": (1, 2, 3, 5), "mpi": (1, 2, 3, 5), "staged": (3,)}


@functools.cache
def reports(transport, size):
    try:
        return LAUNCHERS[transport](group_cases.run_all, size)
    except Exception as error:  # or each case would launch again
        return [dict.fromkeys(group_cases.CASES, repr(error))]


@pytest.mark.parametrize("case", group_cases.CASES)
@pytest.mark.parametrize(
    ("transport", "size"), [(name, size) for name, sizes in SIZES.items() for size in sizes]
)
def test_case(transport, size, case):
    for rank, report in enumerate(reports(transport, size)):
        assert report[case] == "passed", f"rank {rank}: {report[case]}"
