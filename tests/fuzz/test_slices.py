"""A quick, seeded slice of each fuzzer, and proof that the fuzzers can fail."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.ranks import run_ranks

from fuzz import harness
from fuzz.codec_strings import codec_strings
from fuzz.states import codec_states, hook_states

PACKETS = """
from support.economy import economise

economise()
from fuzz import harness, models, packets
from thinwire.codecs import dense, wire

try_case = packets.packets(quick=True)
outcomes = harness.run(try_case, harness.capped(range(6000)))
assert len(outcomes) == 2 * len({codec.name for codec in packets.MAIN_CODECS}), outcomes
assert min(outcomes.values()) > 20, outcomes
outcomes = harness.run(models.models(quick=True), harness.capped(range(1500)))
assert len(outcomes) == 8, outcomes

# Plant a fault: the parser accepts one byte fewer than the decoder's vector loads read.
sizes = dense.DenseCodec.sizes
dense.DenseCodec.sizes = lambda self, *of: sizes(self, *of) - (self.name == "dither")
wire.format_of.cache_clear()
print("planted")
harness.run(try_case, range(6000))
"""


def checked(code):
    """Bounds checks are compiled in, so they need a process of their own."""
    settings = {"NUMBA_BOUNDSCHECK": "1", "OMP_NUM_THREADS": "1", "THINWIRE_THREADS": "2"}
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )


def test_packets_stay_in_bounds_until_a_fault_is_planted():
    result = checked(PACKETS)
    assert result.stdout == "planted\n", result.stderr
    assert result.stderr.endswith("IndexError: vector access is out of bounds\n")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_a_case_cannot_take_unbounded_memory():
    result = checked("from fuzz import harness\nfor _ in harness.capped([1]): bytes(2**31)")
    assert "MemoryError" in result.stderr


def test_a_case_cannot_hang():
    code = "from fuzz import harness\nharness.MOST_SECONDS = 1\nfor _ in harness.capped([1]):\n"
    assert checked(code + "  while True: pass").returncode == -signal.SIGALRM


@pytest.mark.parametrize(("fuzzer", "cases"), [(codec_strings, 20_000), (codec_states, 3000)])
def test_in_one_process(fuzzer, cases):
    outcomes = harness.run(fuzzer(quick=True), range(cases))
    assert len(outcomes) == 2
    assert min(outcomes.values()) > cases / 20


def test_hook_states():
    outcomes = run_ranks(lambda rank: harness.run(hook_states(quick=True), range(600)), 2)[0]
    assert outcomes["loaded"] > 30
    assert outcomes["refused"] > 30
