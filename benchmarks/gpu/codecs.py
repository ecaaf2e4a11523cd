"""The codecs, beside a copy, `torch.topk` and their own arithmetic under torch.compile.

Compiling the peers takes most of the time, so each codec and dtype has a process. All compile
together, and are then timed one after another.
"""

import functools
import itertools
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import torch

import thinwire as tw
from benchmarks.gpu import peers
from benchmarks.gpu.timing import best_times, setting
from benchmarks.timing import print_table

POWERS = {torch.float32: (20, 24, 28), torch.bfloat16: (24, 28)}
PEERS = {
    tw.codec("masked:bits=3"): (peers.encode_rotated, peers.decode_rotated),  # the default's
    tw.Rotated(3): (peers.encode_rotated, peers.decode_rotated),
    tw.OneBit(): (peers.encode_onebit, peers.decode_onebit),
    tw.Dither(7): (peers.encode_dither, peers.decode_dither),
    tw.TopK(0.01): (peers.encode_topk, peers.decode_topk),
    tw.RandomK(0.01): (peers.encode_randomk, peers.decode_randomk),
    tw.LowRank(peers.RANK): (peers.encode_lowrank, peers.decode_lowrank),
}
HEADER = ("Case", "Call, µs", "On the GPU, µs", "Copies", "Peer", "Its call, µs", "Speed-up")
UNCACHED = 1 << 28  # bytes that calls take turns on, so that none finds its input in the cache


def _values(codec, dtype, power):
    x = torch.randn(2**power, dtype=dtype, device="cuda")
    return x.view(math.isqrt(len(x)), -1) if isinstance(codec, tw.LowRank) else x


def _compile(codec, x):
    encode, decode = (torch.compile(each, dynamic=False, fullgraph=True) for each in PEERS[codec])
    if isinstance(codec, tw.LowRank):
        encode = functools.partial(encode, residual=torch.zeros_like(x, dtype=torch.float32))
    decode(x, *encode(x))
    tw.decode(tw.encode(x, codec, 1, key=len(x)), out=x)
    return encode, decode


def _rows(codec, dtype, power, encode, decode):
    turns = min(max(UNCACHED // (2**power * dtype.itemsize), 1), 8)
    xs = [_values(codec, dtype, power) for _ in range(turns)]
    outs, key = [torch.empty_like(x) for x in xs], len(xs[0])
    packets, sent = [tw.encode(x, codec, 1, key=key) for x in xs], [encode(x) for x in xs]
    encoders = {
        "thinwire": lambda i: tw.encode(xs[i % turns], codec, 1, key=key),
        "torch.compile": lambda i: encode(xs[i % turns]),
    }
    if isinstance(codec, tw.TopK):
        encoders["torch.topk"] = lambda i: peers.largest(xs[i % turns])
    decoders = {
        "thinwire": lambda i: tw.decode(packets[i % turns], out=outs[i % turns]),
        "torch.compile": lambda i: decode(outs[i % turns], *sent[i % turns]),
    }
    for operation, calls in ("encode", encoders), ("decode", decoders):
        calls["copy"] = lambda i: outs[i % turns].copy_(xs[i % turns])
        times = best_times(calls, repeats=24 if power < 28 else 8)
        ours, copy = times.pop("thinwire"), times.pop("copy")
        own = (f"{codec} {operation}", round(ours.call * 1e6), round(ours.gpu * 1e6))
        for name, peer in times.items():
            yield *own, ours.call / copy.call, name, round(peer.call * 1e6), peer.call / ours.call


def _measure(all_compiled, alone, case):
    codec, dtype = case
    try:
        compiled = {}
        for power in POWERS[dtype]:
            compiled[power] = _compile(codec, _values(codec, dtype, power))
            torch.cuda.empty_cache()
    finally:
        all_compiled.wait()
    with alone:
        rows = {power: list(_rows(codec, dtype, power, *compiled[power])) for power in compiled}
        torch.cuda.empty_cache()
    return {(dtype, power): each for power, each in rows.items()}


def main():
    print(setting())
    cases, context = list(itertools.product(PEERS, POWERS)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        measure = functools.partial(_measure, manager.Barrier(len(cases)), manager.Lock())
        runs = [pool.submit(measure, case) for case in cases]
        results = [run.result() for run in runs if not run.exception()]
    for dtype, powers in POWERS.items():
        for power in powers:
            title = f"2^{power} values of {str(dtype).removeprefix('torch.')}"
            rows = (row for result in results for row in result.get((dtype, power), ()))
            print_table(title, HEADER, rows)
    for run in runs:
        run.result()  # raises what went wrong, now that the rest is printed


if __name__ == "__main__":
    main()
