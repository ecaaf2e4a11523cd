"""Mutated packets, with checksums repaired so that they reach the parser and the kernels."""

import random
import struct

import numpy as np
import pytest
import xxhash
from support.codecs import MAIN_CODECS, golden_input

import thinwire as tw


def mutated(stored, draw):
    body = bytearray(stored[:-8])
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(5, draw.choice((70, len(body))))
        filler = draw.choice((draw.randbytes(9), b"\xff" * 9, bytes(9), b"9" * 9))
        length = draw.choice((1, 1, 2, 8))
        body[at : at + length] = filler[: length + (draw.random() < 0.05)]
    body[8:16] = struct.pack("<Q", len(body) + 8)
    return body + struct.pack("<Q", xxhash.xxh3_64_intdigest(body))


@pytest.mark.parametrize("codec", MAIN_CODECS, ids=str)
def test_a_mutated_packet_decodes_or_raises_decode_error(codec):
    stored, draw = bytes(tw.encode(golden_input(np.dtype("f4")), codec, 0)), random.Random(0)
    refused = 0
    for _ in range(3000):
        try:
            assert isinstance(tw.decode(mutated(stored, draw), max_values=2**20), np.ndarray)
        except tw.DecodeError:
            refused += 1
    assert 300 < refused < 2700
