import struct
import tracemalloc

import numpy as np
import pytest
import xxhash
from support.codecs import assert_same_bits, normal

import thinwire as tw
from thinwire._kernels.cpu.dense import tile_decoder

STORED = bytes(tw.encode(normal((3, 40)), tw.Rotated(4), seed=9))


def forged(name=b"none", shape=(1,), dtype=2, payload=b"\0" * 4, axes=None):
    rest = struct.pack(f"<{len(shape)}Q", *shape) + name + payload
    counts = (dtype, len(shape) if axes is None else axes, len(name))
    body = struct.pack("<4sBBBBQQ", b"TWIR", 1, *counts, 32 + len(rest), 0) + rest
    return body + struct.pack("<Q", xxhash.xxh3_64_intdigest(body))


def test_a_packet_built_from_the_specification_decodes():
    assert tw.decode(forged(shape=(1, 2), payload=struct.pack("<2f", 1.5, -2))).tolist() == [
        [1.5, -2]
    ]


def test_any_buffer_will_do():
    array = np.frombuffer(STORED, np.uint8)
    for buffer in bytearray(STORED), memoryview(STORED), array, array.repeat(2)[::2]:
        assert_same_bits(tw.decode(buffer), tw.decode(STORED))


def test_every_truncation_is_named():
    for length in range(len(STORED)):
        with pytest.raises(tw.DecodeError, match="truncated"):
            tw.decode(STORED[:length])


def test_every_flipped_bit_is_caught_and_leaves_out_alone():
    out = np.zeros((3, 40), np.float32)
    for bit in range(8 * len(STORED)):
        damaged = bytearray(STORED)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(tw.DecodeError, match="checksum" if bit >= 8 * 16 else "packet"):
            tw.decode(damaged, out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (STORED + b"\0", "trailing bytes"),
        (STORED[:4] + b"\3" + STORED[5:], "version 3.*newer thinwire"),
        (b"\x80\x04 a pickle", "not a thinwire packet"),
        (forged(dtype=13), "unknown dtype"),
        (forged(name=b"rotated:bits=4", dtype=4), "does not encode int8"),
        (forged(name=b"zstd"), "unknown codec"),
        (forged(name=b"\xff"), "unknown codec"),
        (forged(name=b"rotated:bits=9"), "bits must be"),
        (forged(name=b"NONE"), "stored spelling"),
        (forged(name=b"none:ef=vanilla"), "stored spelling"),
        (forged(axes=3), "malformed"),
        (forged(shape=(1,) * 65), "65 axes"),
        (forged(shape=(2,)), "has 4 bytes.*takes 8"),
        (forged(shape=(2**32, 2**32)), "past the limit"),
        (forged(shape=(0, 2**63), payload=b""), "past the limit"),
        (forged(shape=(10**9,)), "takes 4000000000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named_before_anything_is_allocated(stored, cause):
    tracemalloc.start()
    try:
        with pytest.raises(tw.DecodeError, match=cause):
            tw.decode(stored)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_the_limit_is_adjustable():
    assert tw.decode(STORED, max_values=120).shape == (3, 40)
    with pytest.raises(tw.DecodeError, match=r"limit of 119 values.*max_values"):
        tw.decode(STORED, max_values=119)
    for no_limit in None, np.inf, 1e9:
        assert tw.decode(STORED, max_values=no_limit).shape == (3, 40)
    for nonsense in -1, np.nan, "many":
        with pytest.raises(ValueError, match="max_values must be"):
            tw.decode(STORED, max_values=nonsense)


def test_refused_packets_leave_little_behind():
    tracemalloc.start()
    try:
        for count in range(2**30 - 200, 2**30):
            with pytest.raises(tw.DecodeError, match="has 4 bytes"):
                tw.decode(forged(shape=(count,)))
        assert tracemalloc.get_traced_memory()[0] < 2_000_000
    finally:
        tracemalloc.stop()


def test_a_sender_cannot_cause_a_compilation_with_each_number_of_levels():
    def decode(levels):
        stored = forged(str(tw.Dither(levels)).encode(), payload=b"\0\0\x80\x3f" + b"\xff" * 256)
        assert tw.decode(stored) == np.float32(255 - levels) / np.float32(levels)

    decode(64)
    compiled = tile_decoder._decoder.cache_info().currsize
    for levels in range(65, 128):
        decode(levels)
    assert tile_decoder._decoder.cache_info().currsize == compiled
