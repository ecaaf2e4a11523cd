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


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_to_exact_arithmetic_in_registers(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).parents[1] / "support" / "compile_kernels.py"
    command = [sys.executable, "-P", script, str(capability)]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    variants = list(map(json.loads, lines))
    assert {variant["kernel"] for variant in variants} == {
        f"{gpu.__name__}.{path.stem}.{name}"
        for path in Path(gpu.__file__).parent.glob("*.py")
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
    }
    assert [variant for variant in variants if variant["inexact"] or variant["spilled bytes"]] == []
