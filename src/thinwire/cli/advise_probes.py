"""What `thinwire advise` measures: the cost of each codec here, and the link under torchrun."""

import math
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import thinwire as tw
from thinwire._kernels.devices import HOST, device_of
from thinwire._kernels.layout import TILE, one_source
from thinwire.arrays.interop import as_buffer
from thinwire.cli.advise_model import PAYLOAD_SHARE, Cost, Embedding
from thinwire.codecs import wire
from thinwire.codecs.rotated import Masked
from thinwire.codecs.wrappers import CodecLike
from thinwire.collectives.link import least, link_speed, round_trip
from thinwire.collectives.mean import quantisations
from thinwire.collectives.relay import FAN_OUT
from thinwire.collectives.squeeze import squeeze
from thinwire.pytorch.watch.default import cheapest_codec

PLAIN, FP16, DEFAULT = "plain", "fp16", "default"
# The codecs that are weighed beside the default.
OTHER_CODECS = ["rotated:bits=4", "rotated:bits=2", "rotated:bits=1", "lowrank:rank=16"]

_LARGEST_SAMPLE = 1 << 22  # about a bucket
# A hook's own Python and messages. Beyond coding and traffic, steps of a small transformer took
# 0.5 ms longer with the fp16 hook, and 0.7 ms with thinwire's.
_HOOK_SECONDS = 0.6e-3
_PROBE_SECONDS = 0.25  # to outlast latency and a shaper's burst
_PROBE_ROUND_TRIPS = 8
_SMALLEST_PROBE, _LARGEST_PROBE = 1 << 16, 1 << 26


def default_for(workers: int) -> Masked:
    """What `tw.register(model)` settles on for ordinary tensors. Others get more bits."""
    return cheapest_codec(quantisations(range(workers)))


def measure_costs(
    parameters: int, workers: int, device: str = "cpu", embedding: Embedding | None = None
) -> dict[str, Cost]:
    """Each method's cost for a model of this size, from one square matrix of up to a bucket."""
    side = math.isqrt(min(parameters, _LARGEST_SAMPLE))
    sample = torch.randn(side, side, device=device)
    if embedding:
        run = TILE * max(embedding.width // TILE, 1)  # a wide row's tiles are idle together
        tiles = sample.view(-1)[: side**2 // run * run].view(-1, run)
        order = torch.randperm(len(tiles), generator=torch.Generator().manual_seed(0))
        tiles[order[: round(len(tiles) * embedding.idle_values(TILE) / parameters)]] = 0
    mask_bits = embedding.rows / parameters if embedding else 0
    out, scale = torch.empty_like(sample), parameters / sample.numel()

    def seconds(call: Callable[[], object]) -> float:
        def finished() -> None:
            call()
            out[0, 0].item()  # waits for a GPU

        return scale * min(timeit.repeat(finished, number=1, repeat=9))

    def cost_of(codec: CodecLike) -> Cost:
        packet = tw.encode(sample, codec, key="sample")
        nbytes: float = packet.nbytes
        if sample.is_cpu:  # gloo leaves zeros out, but a mean of many workers may have none
            saved = len(packet.payload) - len(squeeze(packet.payload))
            nbytes -= saved / 2 if workers > 2 else saved
        return Cost(
            8 * nbytes / sample.numel() + (0 if isinstance(codec, Masked) else mask_bits),
            seconds(lambda: tw.encode(sample, codec, key="sample")),
            seconds(_mean_of_two(packet, out)) / 2
            if isinstance(codec, Masked)
            else seconds(lambda: tw.decode(packet, out=out)),
            _HOOK_SECONDS,
            means=2 if isinstance(codec, tw.LowRank) else 1,
        )

    half = sample.half()
    casts = seconds(lambda: sample.half().div_(2)), seconds(lambda: out.copy_(half))
    fp16 = Cost(16, *casts, _HOOK_SECONDS)
    default = default_for(workers)
    others = [codec for codec in map(tw.codec, OTHER_CODECS) if codec != tw.Rotated(default.bits)]
    codecs = {DEFAULT: default} | {str(codec): codec for codec in others}
    return {PLAIN: Cost(32), FP16: fp16} | {name: cost_of(each) for name, each in codecs.items()}


def _mean_of_two(packet: tw.Packet, out: torch.Tensor) -> Callable[[], object]:
    """The default adds payloads before it rotates them back, so it needs no two decodings."""
    layout = wire.format_of(packet.codec, packet.dtype, packet.shape).layout
    both = device_of(packet.payload).concatenate([packet.payload[None]] * 2)
    sources, values = one_source(packet.seed).repeat(2), as_buffer(out.view(-1))
    return lambda: packet.codec.decode(both, sources, layout, values)


class Link(NamedTuple):
    speed: float  # each rank's in bit/s, while all ranks send
    round_trip: float


def measure_link(process_group: Any = None) -> Link:
    """All ranks of a gloo group call this together."""
    transport = tw.Group.torch(process_group).transport
    # Many ranks pass their news on in rounds.
    seconds = round_trip(transport) / math.ceil(math.log(transport.size, FAN_OUT))
    latency = float(-least(transport, -np.array([seconds]))[0])
    # TCP takes some round trips to find a link's speed, so probes grow until they outlast those.
    enough, nbytes = max(_PROBE_SECONDS, _PROBE_ROUND_TRIPS * latency), _SMALLEST_PROBE
    while True:
        speed = link_speed(transport, HOST, nbytes)
        if nbytes >= min(speed * enough / 2, _LARGEST_PROBE):
            return Link(8 * speed / PAYLOAD_SHARE, latency)
        nbytes = min(int(speed * enough), 16 * nbytes, _LARGEST_PROBE)
