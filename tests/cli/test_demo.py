import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.cli import needs_shaping, refuse
from support.ranks import PATIENCE
from typer.testing import CliRunner

from thinwire.cli import app

COMMAND = [sys.executable, "-m", "thinwire"]


def figures(output, label):
    """The figures of plain DDP, thinwire and Trickle in one row of the table."""
    row = re.search(rf"^ *{re.escape(label)} .*", output, re.MULTILINE)[0]
    return [float(number) for number in re.findall(r"\d+\.\d+", row)]


@needs_shaping
def test_the_demo_measures_a_real_link_and_saves_its_chart(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('a file of the user ran')")
    command = [sys.executable, "-P", "-m", "thinwire", "demo", "--steps", "80"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "real 100 Mbit/s link" in output
    assert "computed" not in output
    plain_loss, thin_loss, trickle_loss = figures(output, "Held-out loss")
    assert plain_loss < 4  # guessing gives ln(128) = 4.85
    assert thin_loss == pytest.approx(plain_loss, rel=0.01)
    plain_sent, thin_sent, trickle_sent = figures(output, "Sent per rank")
    assert plain_sent > 80  # 80 times the model's 1 MB, plus headers
    assert 0 < thin_sent < plain_sent / 5
    assert trickle_loss == pytest.approx(plain_loss, rel=0.1)
    assert 0 < trickle_sent < thin_sent
    assert figures(output, "Training time")[0] >= 6.4
    assert (tmp_path / "thinwire-demo.png").read_bytes().startswith(b"\x89PNG")


def test_without_namespaces_or_matplotlib_the_demo_says_what_it_computed(tmp_path, monkeypatch):
    refuse("unshare", tmp_path, monkeypatch)
    program = "import sys; sys.modules['matplotlib'] = None; import thinwire.__main__"
    command = [sys.executable, "-c", program, "demo", "--steps", "3", "--mbit", "1"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "unshare: not permitted" in output
    assert "computed, not measured" in output
    assert figures(output, "Sent per rank")[0] == 3.0
    assert figures(output, "Training time (computed)")[0] >= 24
    assert "pip install 'matplotlib>=" in output


def living(session):
    """The command line of each running process of a session, by process id."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, its_session, *_ = (folder / "stat").read_text().rpartition(")")[2].split()
            if int(its_session) == session and state != "Z":
                found[int(folder.name)] = (folder / "cmdline").read_text()
    return found


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def running_demo(tmp_path):
    """A demo that would run for hours and its ranks' ids. It must leave nothing behind."""

    def ranks():
        return [pid for pid, line in living(demo.pid).items() if "thinwire.harness.ranks" in line]

    with subprocess.Popen(
        [*COMMAND, "demo", "--steps", "1000000"],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as demo:
        try:
            wait_until(lambda: any(tmp_path.glob("thinwire-*/store")))
            yield demo, ranks()
            wait_until(lambda: not living(demo.pid))
            assert not any(tmp_path.glob("thinwire-*"))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(demo.pid, signal.SIGKILL)


needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


@needs_proc
@pytest.mark.parametrize(
    ("send", "number", "code"),
    [
        (os.killpg, signal.SIGINT, 130),
        (os.kill, signal.SIGTERM, 143),
        (os.kill, signal.SIGKILL, -9),
    ],
    ids=["ctrl-c", "terminated", "killed"],
)
def test_a_stopped_demo_is_quiet_and_leaves_nothing_behind(running_demo, send, number, code):
    demo, ranks = running_demo
    assert len(ranks) == 2
    send(demo.pid, number)
    assert demo.communicate()[1].strip() == ""
    assert demo.returncode == code


@needs_proc
def test_a_killed_rank_ends_the_demo_with_a_clear_error(running_demo):
    demo, ranks = running_demo
    os.kill(ranks[0], signal.SIGKILL)
    assert re.match(r"thinwire: rank \d was stopped \(Killed\)", demo.communicate()[1])
    assert demo.returncode == 1


def test_without_torch_the_demo_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = CliRunner().invoke(app, ["demo"])
    assert result.exit_code == 1
    assert "pip install 'torch>=" in result.output


@pytest.mark.parametrize("option", [("--steps", "0"), ("--mbit", "0"), ("--codec", "zip")])
def test_a_bad_option_is_named(option):
    result = CliRunner().invoke(app, ["demo", *option])
    assert result.exit_code == 2
    assert re.search(f"Invalid value for .*{option[0][1:]}", result.output)


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "thinwire", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "demo" in result.stdout
    assert not re.search(r"\| +(torch|numba|numpy|matplotlib)$", result.stderr, re.MULTILINE)
