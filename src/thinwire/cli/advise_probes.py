"""What `thinwire advise` measures: the cost of each codec here, and the link under torchrun."""

import math
import statistics
import timeit
from collections.abc import Callable

import torch
import torch.distributed as dist

import thinwire as tw
from thinwire.cli.advise_model import PAYLOAD_SHARE, Cost, payloads_sent
from thinwire.codecs.parse import CodecLike
from thinwire.pytorch.hook import DEFAULT_CODEC

PLAIN, FP16, DEFAULT = "plain", "fp16", "default"
# The codecs that are weighed beside the default.
OTHER_CODECS = ["rotated:bits=4", "rotated:bits=2", "rotated:bits=1"]

_LARGEST_SAMPLE = 1 << 22  # about a bucket
_LONG_ENOUGH = 0.25  # seconds, to outlast latency and a shaper's burst
_LARGEST_PROBE = 1 << 24


def measure_costs(parameters: int, device: str = "cpu") -> dict[str, Cost]:
    """Each method's cost for a model of this size, from one square matrix of up to a bucket."""
    side = math.isqrt(min(parameters, _LARGEST_SAMPLE))
    sample = torch.randn(side, side, device=device)
    out, scale = torch.empty_like(sample), parameters / sample.numel()

    def seconds(call: Callable[[], object]) -> float:
        def finished() -> None:
            call()
            out[0, 0].item()  # waits for a GPU

        return scale * min(timeit.repeat(finished, number=1, repeat=9))

    def cost_of(codec: CodecLike) -> Cost:
        packet = tw.encode(sample, codec)
        return Cost(
            8 * packet.nbytes / sample.numel(),
            seconds(lambda: tw.encode(sample, codec)),
            seconds(lambda: tw.decode(packet, out=out)),
        )

    half = sample.half()
    fp16 = Cost(16, seconds(lambda: sample.half().div_(2)), seconds(lambda: out.copy_(half)))
    others = [codec for codec in map(tw.codec, OTHER_CODECS) if codec != DEFAULT_CODEC]
    codecs = {DEFAULT: DEFAULT_CODEC} | {str(codec): codec for codec in others}
    return {PLAIN: Cost(32), FP16: fp16} | {name: cost_of(each) for name, each in codecs.items()}


def measure_link() -> float:
    """Each rank's link in bit/s, from all-reduces of growing size. All ranks call this together."""

    def seconds_for(values: torch.Tensor) -> float:
        def exchange() -> None:
            dist.all_reduce(values)
            dist.barrier()  # a rank can finish while its own bytes are still queued

        seconds = torch.tensor(statistics.median(timeit.repeat(exchange, number=1, repeat=3)))
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    values = torch.zeros(1 << 12)
    while (seconds := seconds_for(values)) < _LONG_ENOUGH and len(values) < _LARGEST_PROBE:
        growth = max(2, int(_LONG_ENOUGH / seconds / 2))
        values = torch.zeros(min(len(values) * growth, _LARGEST_PROBE))
    return 8 * values.nbytes * payloads_sent(dist.get_world_size()) / seconds / PAYLOAD_SHARE
