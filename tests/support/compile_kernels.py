"""Compile each kernel for a GPU that need not exist, as real calls would, and print what came out.

Run as a module with a target, such as sm_90 or gfx942, and without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import triton
from support.economy import economise
from support.every_kernel import use_every_kernel
from triton.backends.compiler import GPUTarget

from thinwire._kernels import devices
from thinwire.arrays import interop


def for_nvidia(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    inexact = r"\b(?:fma|mad)\.\S*f(?:32|64)|\S+\.(?:ftz|approx|full|tf32)\S*"
    return int(re.search(r"STACK:(\d+)", usage)[1]), re.findall(inexact, compiled.asm["ptx"])


def for_amd(compiled):
    """Its exact division is made of fused operations, so look before that is expanded."""
    spilled = re.search(r"\.private_segment_fixed_size: (\d+)", compiled.asm["amdgcn"])[1]
    inexact = r"\b(?:contract|afn|arcp|fast|preserve-sign)\b|llvm\.fm(?:a|uladd)\.f\d+"
    return int(spilled), re.findall(inexact, compiled.asm["llir"])


def main(name):
    if name.startswith("sm_"):
        target, inspect = GPUTarget("cuda", int(name[3:]), 32), for_nvidia
    else:
        target, inspect = GPUTarget("hip", name, 64), for_amd
    variants = {}

    def compile_instead(kernel, grid):
        def call(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            variants[compiled.hash] = f"{kernel.fn.__module__}.{kernel.fn.__name__}", compiled

        return call

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = compile_instead
    devices.has_kernels, interop.host_address = lambda place: True, lambda x: 0
    use_every_kernel("cpu")
    for kernel, compiled in variants.values():
        spilled, inexact = inspect(compiled)
        found = {"spilled bytes": spilled, "shared bytes": compiled.metadata.shared}
        print(json.dumps({"kernel": kernel, **found, "inexact": sorted(set(inexact))}))


if __name__ == "__main__":
    economise()
    main(sys.argv[1])
