"""The interpreter accepts code that the compiler rejects, and hides what it would produce."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.gpu import MARKS

from thinwire._kernels import gpu

pytestmark = MARKS

# Their results stay with one rank, so they need full precision, but not the CPU's bits.
PROJECTIONS = ("._project_rows_kernel", "._project_columns_kernel")
LEAST_SHARED_MEMORY = 99 * 1024  # for one program, on any GPU from sm_80 on


@pytest.mark.parametrize("target", os.environ.get("THINWIRE_GPU_TARGETS", "sm_90").split())
def test_every_kernel_compiles_to_exact_arithmetic_in_registers(target):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "support.compile_kernels", target]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    variants = list(map(json.loads, lines))
    assert {variant["kernel"] for variant in variants} == {
        f"{gpu.__name__}.{path.stem}.{name}"
        for path in Path(gpu.__file__).parent.glob("*.py")
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
    }
    for variant in variants:
        allowed = {"fma.rn.f32"} if variant["kernel"].endswith(PROJECTIONS) else set()
        assert set(variant["inexact"]) <= allowed, variant
        assert not variant["spilled bytes"], variant
        assert variant["shared bytes"] <= LEAST_SHARED_MEMORY, variant
