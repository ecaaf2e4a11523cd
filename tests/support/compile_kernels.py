"""Compile each kernel for a GPU that need not exist, as real calls would, and print what came out.

Run as a script with the compute capability, and without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import thinwire as tw
from thinwire._kernels import devices
from thinwire._kernels.dtypes import working
from thinwire._kernels.layout import SOURCE, Blend, Layout, segment_table
from thinwire._kernels.matrices import Matrices
from thinwire.arrays.interop import dtype_of
from thinwire.codecs import wire

# Between them, these take every branch that is settled while compiling.
PACKETS = [
    ("rotated:bits=4", torch.float32),
    ("rotated:bits=1,ef=vanilla", torch.bfloat16),
    ("rotated:bits=7", torch.float64),
    ("onebit", torch.float64),
    ("onebit:scaled=false", torch.int16),
    ("dither:levels=7", torch.float16),
    ("dither:levels=12,partition=natural,normalize=l2,unbiased=false", torch.float32),
    ("cast", torch.float64),
    ("topk:k=0.01,dtype=bfloat16", torch.float32),
    ("topk:k=0.01", torch.int64),
    ("randomk:k=0.01,ef=vanilla", torch.bfloat16),
    ("randomk:k=0.01", torch.float32),
]
# Ranks and dtypes, with the least and the most to keep in registers.
FACTORS = [(2, torch.bfloat16), (128, torch.float64)]


def use_every_kernel():
    sources = np.array([(1, 1), (2, 1)], SOURCE)
    for spec, dtype in PACKETS:
        x = torch.ones(5000, dtype=dtype)
        packet = tw.encode(x, tw.codec(spec), 1)
        tw.decode(packet)
        layout = wire.format_of(packet.codec, packet.dtype, packet.shape).layout
        if dtype == torch.float32:
            payloads = torch.empty((2, layout.nbytes | 1), dtype=torch.uint8)
            packet.codec.decode(payloads, sources, layout, x)
            if packet.codec.name == "rotated":
                packet.codec.reply(payloads, sources, layout, x, payloads[0].clone(), 3)
    devices.device_of(x).idle_segments(x, layout)
    use_low_rank_kernels()
    tw.mix_hash(torch.arange(9), 5)
    tw.index_hash(torch.arange(9, dtype=torch.int32), 5)


def use_low_rank_kernels():
    for rank, dtype in FACTORS:
        x = torch.ones(600 * 600, dtype=dtype)
        device = devices.device_of(x)
        layout = Layout(segment_table([(0, len(x), 0, 0, len(x), 600)]), dtype_of(x))
        matrices, state = Matrices(layout, rank), device.empty(layout.count, working(layout.dtype))
        left, right = (device.orthonormalise(state, matrices, side) for side in ("left", "right"))
        blend = Blend(torch.ones(1, dtype=torch.float64), state, state)
        device.project_rows(x, blend, matrices, right, left)
        device.project_columns(state, matrices, left, right)
        device.expand(left, right, matrices, state, subtract=True)
        device.expand(left, right, matrices, x, subtract=False)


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
    use_every_kernel()
    for variant in variants.values():
        print(json.dumps(describe(*variant)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
