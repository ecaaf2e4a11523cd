"""Use an installation that has no extras. `check` runs this outside the checkout."""

import json
import pydoc
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np

import thinwire as tw


def command(*arguments):
    program = Path(sys.executable).with_name("thinwire")
    return subprocess.run([program, *arguments], capture_output=True, text=True, timeout=200)


def import_error_of(feature):
    try:
        feature()
    except ImportError as error:
        return str(error)
    raise AssertionError(f"{feature} works without its extra")


assert Path(tw.__file__).is_relative_to(sys.prefix), tw.__file__
assert Path(tw.__file__).with_name("py.typed").exists()
assert "Rotated" in pydoc.render_doc(tw)  # which loads every listed name

x = np.random.default_rng(0).standard_normal((64, 512), np.float32)
stored = bytes(tw.encode(x, "rotated:bits=4", seed=0))
assert np.linalg.norm(tw.decode(stored) - x) < 0.15 * np.linalg.norm(x)
assert np.allclose(tw.reduce(x, "asum", axis=1), abs(x).sum(axis=1), rtol=1e-4)
assert tw.mix_hash(np.arange(100), 7).max() == 6
assert tw.sparse.ravel(np.array([[1, 2]]), (3, 4)).tolist() == [6]
assert tw.run_local(lambda group: group.sum(group.rank + 1), 2) == [3, 3]

Path("x.packet").write_bytes(stored)
assert json.loads(command("inspect", "x.packet", "--json").stdout)["shape"] == [64, 512]
assert "not a thinwire packet" in command("inspect", __file__).stderr
assert "demo" in command("--help").stdout

assert "pip install 'torch>=" in command("demo").stderr
advise = "advise --parameters 1M --step-time 1s --workers 2 --link 1Gbit"
assert "pip install 'torch>=" in command(*advise.split()).stderr
for package, feature in [
    ("torch", lambda: tw.register),
    ("torch", lambda: tw.HashedEmbedding),
    ("torch", tw.Group.torch),
    ("mpi4py", tw.Group.mpi),
    ("lightning", lambda: import_module("thinwire.integrations.lightning")),
]:
    assert re.search(f"pip install .*'{package}>=", import_error_of(feature))

print("The wheel works without extras.")
