"""What a mean between ranks asks of the kernels: many segments, at any offsets, from many ranks."""

import numpy as np
import pytest
from support.codecs import MAIN_CODECS, normal
from support.gpu import MARKS, assert_same_values, on_gpu
from support.senders import awkward_senders

import thinwire as tw
from thinwire._kernels.devices import HOST, device_of
from thinwire._kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from thinwire._kernels.layout import SOURCE, Layout, one_source, segment_table, starts_of
from thinwire.codecs.factors import Factors
from thinwire.codecs.rotated import Masked

pytestmark = MARKS

# `Factors` encodes only whole tensors. Between ranks, its factors travel in `Rotated`.
main_codecs = pytest.mark.parametrize(
    "codec", [codec for codec in MAIN_CODECS if not isinstance(codec, Factors)], ids=str
)

# Start, count, tensor, position, total and row, with gaps, and shards that begin inside rows.
SEGMENTS = [(1, 2100, 4, 512, 9000, 45), (2104, 1, 0, 0, 1, 1), (2110, 300, 2, 256, 5000, 2500)]
LENGTH = 2412


def layout_of(codec, dtype=FLOAT32, rows=SEGMENTS):
    segments = segment_table(rows)
    segments["row"] *= codec.needs_row_mask
    segments["nbytes"] = codec.sizes(segments, dtype)
    segments["offset"] = starts_of(segments["nbytes"] + 3)
    return Layout(segments, dtype, between_ranks=True)


def sources_for(codec, weights):
    seeds = [5 if codec.shares_seed else (2**64 - 2 + 3 * i) % 2**64 for i in range(len(weights))]
    return np.array(list(zip(seeds, weights, strict=True)), SOURCE)


def encode_on_both(codec, layout, x, seed, merged=None):
    expected = np.full(layout.nbytes, 0xA5, np.uint8)
    payload = on_gpu(expected)
    codec.encode(x, layout, expected, seed, merged=merged)
    codec.encode(
        on_gpu(x), layout, payload, seed, merged=None if merged is None else on_gpu(merged)
    )
    assert_same_values(payload, expected)
    return expected


def decode_on_both(codec, layout, payloads, sources, subtract=False):
    expected = normal(LENGTH, seed=9)
    out = on_gpu(expected)
    finite = codec.decode(payloads, sources, layout, expected, subtract)
    flags = codec.decode(on_gpu(payloads), sources, layout, out, subtract)
    assert_same_values(out, expected)
    assert HOST.all_true([flags]) == finite
    return expected, finite


@main_codecs
def test_weighted_mean_reply_and_subtraction(codec):
    layout, sources = layout_of(codec), sources_for(codec, [1, 3, 2])
    values = normal((3, LENGTH))
    values[:, 100:400] = values[0, 1900:] = 0
    seeds = sources["seed"].tolist()
    sent = np.stack(
        [encode_on_both(codec, layout, *pair) for pair in zip(values, seeds, strict=True)]
    )
    mean, finite = decode_on_both(codec, layout, sent, sources)
    assert finite
    mean[600:800] = 0  # rows that cancelled
    reply = encode_on_both(codec, layout, mean, 1, merged=sent)
    decode_on_both(codec, layout, reply[None], sources[:1], subtract=True)


@pytest.mark.parametrize(
    ("codec", "dtype", "extreme"),
    [
        (tw.Rotated(4), FLOAT32, 2e38),
        (tw.Rotated(3), BFLOAT16, np.inf),
        (tw.Cast("float16"), FLOAT64, 1e5),
        (tw.codec("none"), BFLOAT16, 2e38),
    ],
    ids=str,
)
def test_a_fused_reply_has_the_bytes_of_decoding_and_encoding(codec, dtype, extreme):
    layout = layout_of(codec, dtype, [(0, 700, 4, 512, 9000, 45), (700, 300, 2, 0, 300, 300)])
    sources, values = sources_for(codec, [1, 3]), normal((2, 1000), dtype)
    values[:, 100:400] = values[0, 500:] = 0
    values[:, 800] = extreme
    sent = np.zeros((2, layout.nbytes), np.uint8)
    for x, row, seed in zip(values, sent, sources["seed"].tolist(), strict=True):
        codec.encode(x, layout, row, seed)
    expected = np.full(layout.nbytes, 0xA5, np.uint8)
    reply, scratch = on_gpu([0, *expected.tolist()]).byte()[1:], on_gpu(values[0])
    finite = codec.reply(sent, sources, layout, values[1], expected, 2**63)
    flags = codec.reply(on_gpu(sent), sources, layout, scratch, reply, 2**63)
    assert_same_values(reply, expected)
    assert HOST.all_true([flags]) == finite == (extreme == 2e38)
    assert_same_values(scratch, values[0])


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32, FLOAT64], ids=str)
def test_a_mean_of_masked_tiles_and_its_reply(dtype):
    codec, values = Masked(3), awkward_senders(dtype)
    count = values.shape[1]
    layout = layout_of(codec, dtype, [(0, count, 4, 512, 9000, 0)])
    sources, sent = np.array([(5, 1), (5, 3), (5, 2)], SOURCE), np.zeros((3, layout.nbytes), "u1")
    for x, row in zip(values, sent, strict=True):
        codec.encode(x, layout, row, 5)
    mean, reply = values[0], np.zeros_like(sent[0])
    out, fused = on_gpu(mean), on_gpu(reply)
    assert not codec.reply(sent, sources, layout, mean, reply, 6)
    assert not HOST.all_true([codec.decode(on_gpu(sent), sources, layout, out)])
    assert_same_values(out, mean)
    if dtype == FLOAT32:
        codec.reply(on_gpu(sent), sources, layout, out, fused, 6)
        assert_same_values(fused, reply)


def test_an_unknown_kind_of_tile_is_refused():
    layout, x = layout_of(tw.Cast()), normal(LENGTH)
    tiles = tw.Cast().tile_format(FLOAT32)._replace(kind="wavelet")
    for name, put in ("CPU", np.array), ("GPU", on_gpu):
        values, payloads = put(x), put(np.zeros((1, layout.nbytes), np.uint8))
        device, refusal = device_of(values), f"the {name} has no kernel for 'wavelet' tiles"
        with pytest.raises(ValueError, match=refusal):
            device.scan(values, layout, tiles, payloads[0])
        with pytest.raises(ValueError, match=refusal):
            device.decode_tiles(tiles, payloads, one_source(0), layout, values, False)


@main_codecs
@pytest.mark.parametrize("size", [2e38, np.inf])
def test_a_mean_is_finite_just_if_its_terms_are(codec, size):
    codec = codec.under_feedback()
    layout, sources, x = layout_of(codec), sources_for(codec, [1, 1]), normal(LENGTH)
    x[2200:2300] = size
    sent = [encode_on_both(codec, layout, x, seed) for seed in sources["seed"].tolist()]
    _, finite = decode_on_both(codec, layout, np.stack(sent), sources)
    assert finite == np.isfinite(size)


@pytest.mark.parametrize("codec", [tw.Cast("float32"), tw.TopK(0.4)], ids=str)
@pytest.mark.parametrize("weights", [(0.15, 1, 0.9), (0.01, 0.12)], ids=str)
def test_rounding_makes_no_mean_of_the_largest_floats_infinite(codec, weights):
    layout, x = layout_of(codec), np.full(LENGTH, np.finfo(FLOAT32).min)
    sent = np.stack([encode_on_both(codec, layout, x, 0)] * len(weights))
    assert decode_on_both(codec, layout, sent, sources_for(codec, weights))[1]


@pytest.mark.parametrize("k", [0.01, 0.4])
def test_malformed_positions_stay_inside_their_segments(k):
    codec, gaps = tw.TopK(k), [0, 2101, 2102, 2103, 2105, 2109, 2410, 2411]
    layout, out = layout_of(codec), on_gpu(np.full(LENGTH, 7, FLOAT32))
    noise = np.random.default_rng(0).integers(0, 256, layout.nbytes, np.uint8)
    payloads = on_gpu([noise, noise | 255, noise & 0])
    codec.decode(payloads, sources_for(codec, [1, 1, 1]), layout, out)
    assert (out[gaps] == 7).all()


def test_idle_segments():
    x = np.full(LENGTH, -0.0, FLOAT32)
    x[[2100, 2105, 2410]] = 1e-45
    tensor = on_gpu(x)
    idle = device_of(tensor).idle_segments(tensor, layout_of(tw.OneBit()))
    assert idle.tolist() == [False, True, True]
