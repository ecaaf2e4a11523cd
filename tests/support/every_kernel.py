"""Calls that start each GPU kernel: for the compiler, and as a script for a sanitizer."""

import numpy as np
import torch

import thinwire as tw
from thinwire._kernels import devices
from thinwire._kernels.dtypes import working
from thinwire._kernels.layout import SOURCE, Blend, Layout, segment_table
from thinwire._kernels.matrices import Matrices
from thinwire.arrays.interop import dtype_of
from thinwire.codecs import wire
from thinwire.collectives.trickle.shared_point import Landing, Rule, SharedPoint

# Between them, these take every branch that is settled while compiling.
PACKETS = [
    ("rotated:bits=4", torch.float32),
    ("rotated:bits=1,ef=vanilla", torch.bfloat16),
    ("rotated:bits=7", torch.float64),
    ("masked:bits=3", torch.float32),
    ("minifloat:bits=8", torch.float32),
    ("minifloat:bits=16", torch.float64),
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


def use_every_kernel(place):
    sources = np.array([(1, 1), (2, 1)], SOURCE)
    for spec, dtype in PACKETS:
        x = (100 * torch.randn(41, 999, device=place)).to(dtype)
        x[3] = 0
        packet = tw.encode(x, tw.codec(spec), 1, key="x")
        tw.decode(packet)
        layout = wire.format_of(packet.codec, packet.dtype, packet.shape).layout
        if dtype == torch.float32:
            payloads = packet.payload.new_empty((2, layout.nbytes | 1))
            payloads[:, : layout.nbytes] = packet.payload
            packet.codec.decode(payloads, sources, layout, x.view(-1))
            if packet.codec.name in ("rotated", "masked"):
                packet.codec.reply(payloads, sources, layout, x.view(-1), payloads[0].clone(), 3)
    devices.device_of(x).idle_segments(x, layout)
    devices.device_of(x).try_kernel()
    use_low_rank_kernels(place)
    use_trickles_kernels(place)
    tw.mix_hash(torch.arange(9, device=place), 5)
    tw.index_hash(torch.arange(9, device=place, dtype=torch.int32), 5)


def use_trickles_kernels(place):
    for dtype in (torch.bfloat16, torch.float64):
        weights = [torch.randn(41 * 999, dtype=dtype, device=place)]
        point, rule = SharedPoint(weights, 0, 0), Rule(1, 1, 1)
        point.advance(weights, None, rule, 0.1)
        messages = np.zeros((2, point.format(0.1).nbytes), np.uint8)
        point.advance(weights, Landing(messages, 0, 0.1, 0), rule)


def use_low_rank_kernels(place):
    for rank, dtype in FACTORS:
        x = torch.randn(600 * 600, dtype=dtype, device=place)
        device = devices.device_of(x)
        layout = Layout(segment_table([(0, len(x), 0, 0, len(x), 600)]), dtype_of(x))
        matrices, state = Matrices(layout, rank), device.empty(layout.count, working(layout.dtype))
        left, right = (device.orthonormalise(state, matrices, side) for side in ("left", "right"))
        blend = Blend(x.new_ones(1, dtype=torch.float64), state, state)
        device.project_rows(x, blend, matrices, right, left)
        device.project_columns(state, matrices, left, right)
        device.expand(left, right, matrices, state, subtract=True)
        device.expand(left, right, matrices, x, subtract=False)


if __name__ == "__main__":
    use_every_kernel("cuda")
    torch.cuda.synchronize()
