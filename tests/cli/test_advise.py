import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import ranks
from support.cli import needs_shaping
from torch.nn.parallel import DistributedDataParallel
from typer.testing import CliRunner

import thinwire as tw
from thinwire.cli import app
from thinwire.cli.advice import verdict
from thinwire.cli.advise_model import PAYLOAD_SHARE, Cost, Setting
from thinwire.cli.advise_probes import DEFAULT, FP16, PLAIN
from thinwire.harness.network import shaped_machines
from thinwire.harness.ranks import run_ranks

JOB = ["advise", "--parameters", "1M", "--step-time", "250 ms"]
COSTS = {PLAIN: Cost(32), FP16: Cost(16, 0.001, 0.001), DEFAULT: Cost(4, 0.01, 0.01)}


def carrying(payload_bits_per_second, parameters=10**6, compute_seconds=0.1, workers=2):
    return Setting(parameters, compute_seconds, workers, payload_bits_per_second / PAYLOAD_SHARE)


def test_a_step_is_computing_and_coding_and_traffic():
    assert carrying(32e6).step_seconds(COSTS[PLAIN]) == pytest.approx(0.1 + 1)
    assert carrying(32e6).step_seconds(COSTS[DEFAULT]) == pytest.approx(0.1 + 0.03 + 1 / 8)
    among_four = carrying(32e6, workers=4).step_seconds(COSTS[DEFAULT])
    assert among_four == pytest.approx(0.1 + 0.0325 + 1.5 / 8)


@pytest.mark.parametrize(
    ("workers", "means", "round_trips"),
    [(2, 1, 0.5), (3, 1, 1), (8, 1, 1), (2, 2, 1), (4, 2, 2), (2, 0, 2), (3, 0, 4)],
)
def test_latency_adds_each_methods_round_trips(workers, means, round_trips):
    near, cost = carrying(32e6, 10**5, workers=workers), Cost(4, means=means)
    added = replace(near, round_trip=0.05).step_seconds(cost) - near.step_seconds(cost)
    assert added == pytest.approx(0.05 * round_trips)


def test_the_backward_pass_hides_all_buckets_but_the_last():
    values = 10 * 25 * 2**18
    quick, slow = (carrying(32 * values / wire, values, compute_seconds=3) for wire in (1, 100))
    assert quick.step_seconds(COSTS[PLAIN]) == pytest.approx(3.1)
    assert slow.step_seconds(COSTS[PLAIN]) == pytest.approx(103 - 0.9 * 2)


@pytest.mark.parametrize("parameters", [10**6, 10**9])
def test_the_break_even_link_divides_gain_from_loss(parameters):
    setting = carrying(1e9, parameters)
    even = setting.break_even(COSTS[DEFAULT], COSTS[PLAIN])
    below, above = (replace(setting, link=even * factor) for factor in (0.98, 1.02))
    assert below.step_seconds(COSTS[DEFAULT]) < below.step_seconds(COSTS[PLAIN])
    assert above.step_seconds(COSTS[DEFAULT]) > above.step_seconds(COSTS[PLAIN])


@pytest.mark.parametrize(
    ("link", "answer"),
    [
        (32e6, r"will help: .* 4\.31x as fast, .* below 9\d\d Mbit/s\. Choose"),
        (320e6, r"will help: .* 1\.40x as fast, .* below 9\d\d Mbit/s\.$"),
        (3.2e6, r'Choose tw.register\(model, "trickle"\).* 100 times as long .* about \d+\.\dx'),
        (1e9, r"will not help: coding .* fp16 hook is the better choice here, at 1\.11x\.$"),
        (32e9, r"will not help: waiting for the link is 1\.0% of a step\.$"),
    ],
)
def test_the_verdict(link, answer):
    assert re.search(answer, verdict(carrying(link), COSTS))


def test_the_command_predicts_each_codec():
    result = CliRunner().invoke(app, [*JOB, "--workers", "2", "--link", "125 kB/s"])
    assert result.exit_code == 0, result.output
    output = " ".join(result.output.split())
    assert "250 ms of computing per step, 2 workers, 1 Mbit/s each" in output
    assert "plain DDP 4 MB 33.7 s" in output
    assert "fp16 hook 2 MB" in output
    assert "default (masked:bits=3)" in output
    assert re.search(r"rotated:bits=1 1[34]\d kB", output)
    assert re.search(r"lowrank:rank=16\S* 1[678]\.?\d? kB", output)
    assert "Compression will help" in output


@pytest.mark.parametrize("width", [16, 512])
def test_the_bytes_predicted_for_an_embedding_are_those_that_the_hook_sends(width):
    rows, lookups = 2**20 // width, 600

    def sent(rank):
        model = DistributedDataParallel(torch.nn.Embedding(rows, width))
        hook = tw.register(model, "masked:bits=3")  # the default's cheapest code
        ids = torch.randint(rows, (lookups,), generator=torch.Generator().manual_seed(rank))
        model(ids).square().sum().backward()
        return hook.stats()["bytes_sent"]

    options = ["--parameters", "1,048,576", "--embedding", f"{rows:,}", str(width), "0.6K"]
    result = CliRunner().invoke(app, [*JOB, "--workers", "2", "--link", "1Gbit", *options])
    predicted = re.search(r"bits=3\) +([\d.]+) kB", result.output)[1]
    assert 1000 * float(predicted) == pytest.approx(ranks.run_ranks(sent, 2)[0], rel=0.1)


def test_on_a_distant_link_low_rank_is_slower_than_the_default_and_units_need_no_quotes():
    options = "--parameters 100 k --step-time=20 ms --workers 2 --link 1 Gbps --latency 100 ms"
    output = " ".join(CliRunner().invoke(app, ["advise", *options.split()]).output.split())
    assert "20 ms of computing per step, 2 workers, 1 Gbit/s each, 100 ms round trip" in output
    default, low_rank = re.findall(r"(?:bits=3\)|rank=16\S*) \S+ kB (\S+) ms", output)
    assert 70 < float(default) < float(low_rank)


def test_the_default_is_the_one_that_so_many_workers_get():
    result = CliRunner().invoke(app, [*JOB, "--workers", "8", "--link", "1Gbit"])
    assert "default (masked:bits=4)" in result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workers", "2", "--link", "100mb"], "bits or bytes"),
        (["--workers", "1", "--link", "1Gbit"], "--workers"),
        (["--workers", "2", "--link", "1Gbit", "--embedding", "50k", "768", "9"], "more values"),
        (["--workers", "2", "--link", "1Gbit", "--embedding", "50", "0", "9"], "more than zero"),
        (["--workers", "2"], "give --workers and --link"),
        (["--link", "1Gbit"], "give --workers and --link"),
        (["--workers", "2", "--link", "1Gbit", "--device", "abacus"], "device 'abacus'"),
    ],
)
def test_bad_options_get_a_message(options, message, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    result = CliRunner().invoke(app, [*JOB, *options], env={"COLUMNS": "200"})
    assert isinstance(result.exception, SystemExit)
    assert message in result.output


def test_under_torchrun_the_ranks_measure_the_link_and_one_answers():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", "thinwire", *JOB]
    output = subprocess.check_output(command, text=True, timeout=120)
    assert output.count("Measured the link") == output.count("2 workers") == 1


@needs_shaping
def test_the_measured_link_is_the_shaped_one():
    with (
        shaped_machines(2, mbit=4) as machines,
        run_ranks(machines, "support.cli:report_link") as reports,
    ):
        [(link, _)] = reports
    assert 1e6 < link < 4.4e6  # a busy machine can only make it look slower
