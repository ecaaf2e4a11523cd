"""Compile each kernel for a GPU that need not exist, as real calls would, and print what came out.

Run as a script with the compute capability, and without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import triton
from support.every_kernel import use_every_kernel
from triton.backends.compiler import GPUTarget

from thinwire._kernels import devices


def describe(name, compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    inexact = r"\b(?:fma|mad)\.\S*f(?:32|64)|\S+\.(?:ftz|approx|full|tf32)\S*"
    return {
        "kernel": name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared bytes": compiled.metadata.shared,
        "inexact": sorted(set(re.findall(inexact, compiled.asm["ptx"]))),
    }


def main(capability):
    variants = {}

    def compile_instead(kernel, grid):
        def call(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            variants[compiled.hash] = f"{kernel.fn.__module__}.{kernel.fn.__name__}", compiled

        return call

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = compile_instead
    devices.has_kernels = lambda place: True
    use_every_kernel("cpu")
    for variant in variants.values():
        print(json.dumps(describe(*variant)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
