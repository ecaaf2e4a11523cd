import socket

import pytest
from support.cli import needs_latency, needs_shaping, refuse

from thinwire.harness.network import ShapingError, shaped_machines
from thinwire.harness.ranks import run_ranks


@needs_shaping
def test_a_link_limits_both_directions_counts_its_bytes_and_leaves_the_host_alone():
    nbytes, mbit = 250_000, 20
    interfaces = socket.if_nameindex()
    with (
        shaped_machines(3, mbit) as machines,
        run_ranks(machines, "support.cli:send_to_rank_0_then_back", nbytes) as reports,
    ):
        (receiving_seconds, acknowledgements), (sending_seconds, sent) = reports
        assert socket.if_nameindex() == interfaces
    # Both peers' bytes pass through rank 0's one link.
    assert min(receiving_seconds, sending_seconds) >= 2 * nbytes * 8 / (mbit * 1e6)
    assert 2 * nbytes < sent < 2.4 * nbytes
    assert acknowledgements < 0.2 * nbytes


@needs_latency
def test_a_link_can_have_a_latency():
    with (
        shaped_machines(2, 100, round_trip=0.1) as machines,
        run_ranks(machines, "support.cli:send_to_rank_0_then_back", 1) as reports,
    ):
        assert min(seconds for seconds, _ in reports) >= 0.1


@needs_shaping
@pytest.mark.parametrize("tool", ["unshare", "nsenter", "ip", "tc"])
def test_a_tool_that_refuses_is_quoted(tool, tmp_path, monkeypatch):
    refuse(tool, tmp_path, monkeypatch)
    with pytest.raises(ShapingError, match=f"{tool}: not permitted"), shaped_machines(2, 100):
        pass


def test_a_missing_tool_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ShapingError, match="cannot run unshare"), shaped_machines(2, 100):
        pass
