"""Run every test, check and benchmark that needs a GPU, from a clone.

Each part has a time limit, and a failure stops none of the others.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = sys.executable
WORKERS = min(os.cpu_count(), 12)  # each holds a CUDA context
_TESTS = ("-m", "triton", "tests/integrations", "tests/gpu")


def _sanitized(tool):
    """Without PyTorch's cache each tensor is an allocation of its own, whose bounds are checked."""
    return (
        *("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--tool", tool),
        *("--error-exitcode", "1", "--kernel-name", "regex=^_.*_kernel$"),
        *(PYTHON, "-m", "support.every_kernel"),
    )


# Each part's command and its limit in seconds. Those of a stage run together; timings run alone.
STAGES = [
    {
        "tests": ((PYTHON, "-m", "pytest", "-q", *_TESTS, "-n", str(WORKERS)), 200),
        "bounds": (_sanitized("memcheck"), 200),
        "races": (_sanitized("racecheck"), 200),
        "training": ((PYTHON, "-m", "benchmarks.gpu.training"), 200),
    },
    {"codecs": ((PYTHON, "-m", "benchmarks.gpu.codecs"), 150)},
    {"step": ((PYTHON, "-m", "benchmarks.gpu.step"), 120)},
]


def _start(command):
    paths = os.pathsep.join(str(ROOT / each) for each in ("src", "tests", "."))
    return subprocess.Popen(
        ["sh", "-c", 'exec "$@"', "sh", *command],  # a missing program fails like any other part
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    )


def _run(name, command, limit):
    """Whether the part passed, and its section of the report."""
    began, process = time.monotonic(), _start(command)
    try:
        output, _ = process.communicate(timeout=limit)
        outcome = f"failed with status {process.returncode}" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        (output, _), outcome = process.communicate(), "ran out of time"
    heading = f"## {name}: {outcome}, {time.monotonic() - began:.0f} s"
    return outcome == "passed", f"{heading}\n\n{output}\n"


def main():
    names = [name for stage in STAGES for name in stage]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--out", type=Path, default="gpu-report.md")
    options, failed = parser.parse_args(), []
    with options.out.open("w") as report, ThreadPoolExecutor(len(names)) as pool:
        for stage in STAGES:
            chosen = [name for name in stage if name in options.only]
            runs = {name: pool.submit(_run, name, *stage[name]) for name in chosen}
            for name, run in runs.items():
                passed, section = run.result()
                print(section, file=report, flush=True)
                print(section.partition("\n")[0].removeprefix("## "), flush=True)
                failed += [] if passed else [name]
    print(f"The results are in {options.out}.")
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


main()
