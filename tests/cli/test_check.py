import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from support import manual
from support.cli import needs_latency, needs_shaping
from support.ranks import PATIENCE
from typer.testing import CliRunner

from thinwire.cli import app
from thinwire.cli.advise_probes import Link
from thinwire.cli.check.diagnosis import hints, obstacles
from thinwire.cli.check.facts import Facts
from thinwire.cli.check.probes import Findings, may_be_tried
from thinwire.harness.network import shaped_machines


def machine(number, **changes):
    address = f"192.0.2.{number}"
    interfaces = {"lo": ["127.0.0.1"], "docker0": ["172.17.0.1"], "wg0": [address]}
    versions = {"thinwire": "0.1.0", "PyTorch": "2.13.0", "Python": "3.11.2"}
    usual = Facts(f"host{number}", str(number), versions, interfaces, "", address, "wg0", False)
    return replace(usual, **changes)


def findings(*facts, failures=None, round_trip=0.001):
    return Findings([*facts], failures or [{}] * len(facts), {(0, 1): Link(1e8, round_trip)})


def test_sound_machines_get_no_advice():
    sound = findings(machine(1, restarts_slowly=True), machine(2))
    assert obstacles(sound) == hints(sound) == []


@pytest.mark.parametrize(
    ("second", "failures", "message"),
    [
        ({"address": "127.0.1.1"}, {}, "rank 0 cannot reach .* loopback .*IFNAME=wg0 there"),
        ({"address": "172.17.0.1"}, {}, "172.17.0.1 on host2, as it is an address that is theirs"),
        ({"address": "", "chosen": "eth7"}, {}, "'eth7', but no such interface .*=wg0"),
        ({"address": "127.0.1.1", "towards_first": "lo"}, {}, r"docker0 \(172.17.0.1\), wg0"),
        ({}, {1: "timed out"}, "rank 0 cannot connect to .* timed out. A firewall"),
        ({"address": "2001:db8::2"}, {}, "IPv4 and some IPv6"),
        ({"versions": machine(2).versions | {"thinwire": "0.2"}}, {}, "0.1.0 on rank 0, 0.2 on"),
    ],
)
def test_an_obstacle_is_named_with_its_remedy(second, failures, message):
    [found] = obstacles(findings(machine(1), machine(2, **second), failures=[failures, {}]))
    assert re.search(message, found)


def test_hints():
    second = machine(2, restarts_slowly=True, versions=machine(2).versions | {"PyTorch": "2.9.0"})
    versions, restart = hints(findings(machine(1), second, round_trip=0.05))
    assert "2.13.0 on rank 0, 2.9.0 on rank 1" in versions
    assert re.search("On rank 1, .* sysctl", restart)


@pytest.mark.parametrize("address", ["127.0.1.1", "::1", "172.17.0.1"])
def test_an_address_that_leads_back_here_is_tried_only_for_a_rank_that_is_here(address):
    assert not may_be_tried(machine(1), machine(2, address=address))
    assert may_be_tried(machine(1), machine(1, address=address))


def test_without_torchrun_it_says_how_to_start(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    result = CliRunner().invoke(app, ["check"])
    assert (result.exit_code, "torchrun" in result.output) == (1, True)


def on_two_machines(script, folder, round_trip=0):
    """Each one's exit status and output. They have folders of their own."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    common = os.environ | {"PATH": path, "FIRST": "192.0.2.1", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        shells = []
        for node, each in enumerate(stack.enter_context(shaped_machines(2, 20, round_trip))):
            (own := folder / str(node)).mkdir()
            (own / "examples").symlink_to(manual.ROOT / "examples")
            shell = subprocess.Popen(
                [*each.enter, "sh", "-ec", script],
                **{"cwd": own, "env": common | {"NODE": str(node), "INTERFACE": each.interface}},
                **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True},
                process_group=0,
            )
            shells.append(stack.enter_context(shell))
            stack.enter_context(suppress(ProcessLookupError))
            stack.callback(os.killpg, shell.pid, signal.SIGTERM)  # torchrun passes it on
        outputs = [shell.communicate(timeout=PATIENCE)[0] for shell in shells]
    return [(shell.returncode, output) for shell, output in zip(shells, outputs, strict=True)]


@needs_latency
def test_the_manuals_commands_run_on_two_machines(tmp_path):
    [script] = manual.blocks(manual.ROOT / "docs/sites.md", "sh")
    for status, output in on_two_machines(script, tmp_path, round_trip=0.02):
        assert status == 0, output
        assert re.search(r"0 +\S+ +192.0.2.1 +eth0.*1 +\S+ +192.0.2.2 +eth0", output, re.S)
        speed, latency = re.search(r"--link (\S+) Mbit/s --latency (\S+) ms", output).groups()
        assert float(latency) >= 20
        assert float(speed) < 30  # a busy machine can only make a link look worse
        assert re.findall(r"Steps (\d+) to (\d+) done", output) == [("0", "10"), ("10", "20")]


@needs_shaping
def test_with_no_interface_named_both_machines_say_which_to_name(tmp_path):
    settings = "RANK=$NODE WORLD_SIZE=2 MASTER_ADDR=$FIRST MASTER_PORT=29500 GLOO_SOCKET_IFNAME="
    for status, output in on_two_machines(f"{settings} thinwire check", tmp_path):
        assert status == 1, output
        assert output.count("loopback address. Set GLOO_SOCKET_IFNAME=eth0 there") == 2, output
