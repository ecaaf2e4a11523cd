"""The codecs on a GPU, beside a copy, `torch.topk` and their own arithmetic under torch.compile."""

import functools
import math

import torch

import thinwire as tw
from benchmarks import gpu_peers
from benchmarks.timing import best_times, print_table, verdict
from thinwire._kernels import devices
from thinwire.codecs.factors import Factors

POWERS = (16, 20, 24, 28)
LARGE = 2**24  # values, from which a codec is held to the time of a copy
DTYPES = (torch.float32, torch.bfloat16)
PEERS = {
    tw.Rotated(4): (gpu_peers.encode_rotated, gpu_peers.decode_rotated),
    tw.Rotated(2): (
        functools.partial(gpu_peers.encode_rotated, bits=2),
        functools.partial(gpu_peers.decode_rotated, bits=2),
    ),
    # What `LowRank` sends. As with the others, error feedback is left out.
    Factors(gpu_peers.RANK): (gpu_peers.encode_lowrank, gpu_peers.decode_lowrank),
    tw.OneBit(): (gpu_peers.encode_onebit, gpu_peers.decode_onebit),
    tw.Dither(7): (gpu_peers.encode_dither, gpu_peers.decode_dither),
    tw.TopK(0.01): (gpu_peers.encode_topk, gpu_peers.decode_topk),
    tw.RandomK(0.01): (gpu_peers.encode_randomk, gpu_peers.decode_randomk),
}
HEADER = ("Case", "thinwire, µs", "Peer", "Peer, µs", "Speed-up", "Target")


def _finished(call, synchronize):
    call()
    synchronize()


def _cases(x, codec, compiled):
    """Each operation's name, its call, and each peer's call and least speed-up, if any."""
    if isinstance(codec, Factors):
        x = x.view(math.isqrt(len(x)), -1)
    out, packet = torch.empty_like(x), tw.encode(x, codec, 1)
    torch.compiler.reset()  # or the limit on recompiling would leave later shapes uncompiled
    encode, decode = map(compiled, PEERS[codec])
    sent, shared = encode(x), {}
    if isinstance(codec, tw.Rotated | tw.OneBit):
        shared["copy"] = (lambda: out.copy_(x), 1 if len(x) >= LARGE else None)
    encoders = {**shared, "torch.compile": (lambda: encode(x), 2)}
    if isinstance(codec, tw.TopK):
        encoders["torch.topk"] = (lambda: torch.topk(x.abs(), len(x) // 100, sorted=False), 3)
    yield "encode", lambda: tw.encode(x, codec, 1), encoders
    decoders = {**shared, "torch.compile": (lambda: decode(out, *sent), 2)}
    yield "decode", lambda: tw.decode(packet, out=out), decoders


def rows(x, compiled, synchronize):
    for codec in PEERS:
        for operation, ours, peers in _cases(x, codec, compiled):
            calls = {"thinwire": ours, **{name: call for name, (call, _) in peers.items()}}
            times = best_times(
                {
                    name: functools.partial(_finished, call, synchronize)
                    for name, call in calls.items()
                }
            )
            for name, (_, least) in peers.items():
                speed_up = times[name] / times["thinwire"]
                target = verdict(speed_up, at_least=least) if least else ""
                case = f"{codec} {operation}"
                yield case, times["thinwire"] * 1e6, name, times[name] * 1e6, speed_up, target


def main():
    if not torch.cuda.is_available():
        print("There is no CUDA GPU here, so nothing was measured.")
        return
    if not devices.has_kernels(torch.device("cuda")):
        raise SystemExit("The kernels cannot run on this GPU; docs/gpu.md lists what they need.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Targets are for an H100.")
    compiled = functools.partial(torch.compile, dynamic=False, fullgraph=True)
    for dtype in DTYPES:
        for power in POWERS:
            x = torch.randn(2**power, dtype=dtype, device="cuda")
            title = f"2^{power} values of {str(dtype).removeprefix('torch.')}"
            print_table(title, HEADER, rows(x, compiled, torch.cuda.synchronize))


if __name__ == "__main__":
    main()
