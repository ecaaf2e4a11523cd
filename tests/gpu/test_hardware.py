"""What only a real GPU can show."""

import os
import subprocess
import sys

import pytest
import torch
from support.codecs import MAIN_CODECS, normal
from support.gpu import INTERPRETED, MARKS, assert_same_values, on_gpu
from torch import nn

import thinwire as tw
from thinwire.codecs.factors import Factors

pytestmark = [*MARKS, pytest.mark.skipif(INTERPRETED, reason="needs a GPU")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("codec", MAIN_CODECS, ids=str)
def test_every_run_gives_the_same_bits(codec, dtype):
    """With a full GPU, a race between programs shows as bits that move."""
    x = normal((9001, 1237), dtype)
    x[100:3000:2], x[5000:5100] = 0, 64 * x[5000:5100]
    tensor = on_gpu(x)
    expected = bytes(tw.encode(tensor if isinstance(codec, Factors) else x, codec, 1))
    decoded = tw.decode(expected)
    for packet in [tw.encode(tensor, codec, 1) for _ in range(4)]:
        assert bytes(packet) == expected
        assert_same_values(tw.decode(packet), decoded)


def test_top_k_past_32_bits_of_positions():
    x = torch.zeros(2**32 + 5000, dtype=torch.int8, device="cuda")
    positions = [7, 2**31 + 1, 2**32 + 4999]
    x[positions] = 9
    decoded = tw.decode(tw.encode(x, tw.TopK(3)))
    assert torch.equal(decoded, x)


def test_a_graph_takes_hashes_and_refuses_codecs():
    ids, graph = torch.arange(5000, device="cuda"), torch.cuda.CUDAGraph()
    packet = tw.encode(tw.mix_hash(ids, 1000).float(), tw.Rotated())
    with torch.cuda.graph(graph):
        buckets = tw.mix_hash(ids, 1000)
        with pytest.raises(RuntimeError, match="encode cannot be captured"):
            tw.encode(ids.float(), tw.Rotated())
        with pytest.raises(RuntimeError, match="decode cannot be captured"):
            tw.decode(packet)
    ids += 5000
    graph.replay()
    assert_same_values(buckets, tw.mix_hash(ids.cpu().numpy(), 1000))


@pytest.mark.parametrize("codec", ["exact", "rotated:bits=4", "topk:k=0.01"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_whole_models_give_the_hosts_bytes_and_stay_on_their_device(codec, dtype):
    def state(step, place):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(999, 64), nn.BatchNorm1d(64), nn.Linear(64, 999))
        model[2].weight = model[0].weight
        model[0].weight.data[::9] += step / 64
        model[1].num_batches_tracked += step
        return model.to(place, dtype).state_dict()

    def check(actual, expected):
        assert all(each.is_cuda for each in actual.values())
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)

    old, new, old_on_host = state(0, "cuda"), state(1, "cuda"), state(0, "cpu")
    check(tw.decode(tw.encode(new, codec, 1)), tw.decode(tw.encode(state(1, "cpu"), codec, 1)))
    update = bytes(tw.encode(new, codec, 1, base=old))
    assert update == bytes(tw.encode(state(1, "cpu"), codec, 1, base=old_on_host))
    expected = tw.decode(update, base=old_on_host)
    check(tw.decode(update, base=old), expected)
    means = tw.PacketMean(old), tw.PacketMean(old_on_host)
    for mean in means:
        mean.add(update)
    check(*(mean.result() for mean in means))
    tw.decode(update, out=old, base=old)
    check(old, expected)


def test_without_a_working_compiler_tensors_go_through_the_host(tmp_path):
    script = (
        "import torch, thinwire as tw; x = torch.ones(9, device='cuda');"
        "assert torch.equal(tw.decode(tw.encode(x, 'onebit')), x)"
    )
    broken = {**os.environ, "CC": "false", "TRITON_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", script], env=broken, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "to the host and back" in run.stderr
