"""Running `fn(group)` over each transport; every launcher returns the results by rank."""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from support.ranks import PATIENCE, as_nccl, pickled_by_value, run_ranks
from support.seeding import seed_everything

import thinwire as tw

_MPI_PROGRAM = """
import pickle, sys
from mpi4py import MPI
folder, sys.path[0], rank = *sys.argv[1:], MPI.COMM_WORLD.rank
from support.economy import economise
economise()
with open(f"{folder}/call", "rb") as file:
    fn, args = pickle.load(file)
result = fn(*args)
with open(f"{folder}/{rank}", "wb") as file:
    pickle.dump(result, file)
"""


def mpiexec(size, *arguments, timeout=PATIENCE):
    """Run Python with these arguments on `size` ranks of a real MPI."""
    program = Path(sys.executable).with_name("mpiexec")
    command = [program, "-n", str(size), sys.executable, *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # unlike a kill, this lets mpiexec end the ranks
    return subprocess.CompletedProcess(command, process.returncode, output)


def run_mpi(fn, size, *args):
    """Call `fn(*args)` on `size` MPI ranks, which must end cleanly and silently."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickled_by_value(fn, args))
        ended = mpiexec(size, "-c", _MPI_PROGRAM, folder, Path(__file__).parents[1])
        assert (ended.returncode, ended.stdout) == (0, "")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]


def _on_threads(fn, size, timeout=PATIENCE):
    return tw.run_local(fn, size, timeout=timeout)


def _on_gloo(fn, size, timeout=PATIENCE):
    return run_ranks(lambda rank: fn(tw.Group.torch(timeout=timeout)), size)


def _staged_on_gloo(fn, size, timeout=PATIENCE):
    """The code for NCCL, with the CPU in place of the CUDA device."""

    def run(rank):
        with as_nccl():
            return fn(tw.Group.torch(timeout=timeout))

    return run_ranks(run, size)


def _on_mpi(fn, size, timeout=PATIENCE):
    def run():
        seed_everything()
        tw.Group.mpi()  # waits for ranks that are slow to start, as `timeout` may be short
        return fn(tw.Group.mpi(timeout=timeout))

    return run_mpi(run, size)


LAUNCHERS = {"threads": _on_threads, "gloo": _on_gloo, "staged": _staged_on_gloo, "mpi": _on_mpi}
