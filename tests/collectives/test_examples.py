import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.ranks import PATIENCE

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def output_of(capsys):
    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_all_parties_learn_the_vertical_metric(output_of):
    first, second, third = re.findall(r"accuracy (\S+)", output_of("vertical_metric.py"))
    assert first == second == third
    assert float(first) > 0.89  # the noise in the labels allows 0.91


def test_federated_averaging_converges_on_a_tenth_of_the_bytes(output_of):
    sent, plain, accuracy = map(float, re.findall(r"\d[\d.]*", output_of("federated_averaging.py")))
    assert sent < plain / 10
    assert accuracy > 0.95


def test_a_second_process_follows_the_weights():
    command = [sys.executable, EXAMPLES / "weight_sync.py"]
    output = subprocess.check_output(command, text=True, timeout=PATIENCE)
    sent, plain = map(int, re.findall(r"\d+", output))
    assert sent < plain / 20
    assert output.endswith("\nequal\n")


def test_the_recommender_learns_the_tastes(output_of):
    # Always saying no would score 0.75.
    assert float(output_of("recommender.py").removeprefix("accuracy")) > 0.97
