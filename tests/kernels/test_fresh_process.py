"""Imports, the environment and the compile cache, as a new process meets them."""

import os
import subprocess
import sys

ENCODE = """
import sys, numpy as np, thinwire as tw, xxhash
x = np.arange(3000.0).reshape(30, 100)
dtypes = sorted(["f2", "f4"], reverse=sys.argv[1] == "1")
packets = {dtype: bytes(tw.encode(x.astype(dtype), "rotated:3", 1)) for dtype in dtypes}
print(xxhash.xxh3_64_hexdigest(packets["f2"] + tw.decode(packets["f4"]).tobytes()))
"""


def start(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def output(process, status=0):
    text = process.communicate(timeout=200)[0]
    assert process.returncode == status, text
    return text


def test_numpy_use_loads_no_optional_package():
    code = ENCODE + "assert not {'torch', 'triton', 'mpi4py'} & set(sys.modules)"
    output(start(code, 0))


def test_ranks_that_start_together_share_an_empty_cache(tmp_path):
    ranks = [start(ENCODE, rank % 2, NUMBA_CACHE_DIR=str(tmp_path)) for rank in range(3)]
    results = {output(rank) for rank in ranks}
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}
    assert written
    assert results == {output(start(ENCODE, 0, NUMBA_CACHE_DIR=str(tmp_path)))}
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}


def test_nowhere_to_write_and_another_instruction_set_give_the_same_bits():
    # Root ignores permissions, so refuse the probe with which Numba looks for a cache folder.
    read_only = """
import tempfile
def refuse(*arguments, **options):
    raise PermissionError
tempfile.TemporaryFile = refuse
"""
    # Without AVX2, levels are computed and not looked up, as on Arm.
    older = {"NUMBA_CPU_NAME": "ivybridge", "NUMBA_CPU_FEATURES": "+avx,+f16c"}
    older = older if os.uname().machine == "x86_64" else {}
    assert output(start(read_only + ENCODE, 0, **older)) == output(start(ENCODE, 0))


def test_the_thread_count_comes_from_the_environment():
    code = "from thinwire._kernels.cpu import pool; print(pool.thread_count())"
    assert output(start(code, THINWIRE_THREADS=" 5 ")) == "5\n"
    assert output(start(code, LOCAL_WORLD_SIZE="4096")) == "1\n"
    assert "THINWIRE_THREADS must be" in output(start(code, THINWIRE_THREADS="many"), status=1)
