"""A slow decoder for dense packets, written from docs/wire-format.md with no thinwire code."""

import math
import struct

import numpy as np

GAMMA, MASK = 0x9E3779B97F4A7C15, 2**64 - 1
CORNERS = {
    1: {0: 1},
    2: {0: 0.4528, 1: 1.5104},
    3: {0: 0.2452, 2: 1.3330, 3: 2.1436},
    4: {0: 0.1288, 4: 1.2492, 6: 2.0459, 7: 2.7134},
    5: {0: 0.0668, 9: 1.3885, 13: 2.3009, 15: 3.1901},
    6: {0: 0.0342, 21: 1.6571, 28: 2.6480, 31: 3.6209},
    7: {0: 0.0175, 42: 1.6744, 57: 2.7955, 63: 3.9981},
    8: {0: 0.0089, 84: 1.6956, 115: 2.9089, 127: 4.3397},
}


def mix(z):
    z &= MASK
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 & MASK
    z = (z ^ z >> 27) * 0x94D049BB133111EB & MASK
    return z ^ z >> 31


def codes_of(tile, bits):
    words = [tile[: 32 * bits][at : at + 64] for at in range(0, 32 * bits, 64)]
    lanes = [
        int.from_bytes(b"".join(w[len(w) // 16 * j :][: len(w) // 16] for w in words), "little")
        for j in range(16)
    ]
    return np.array([[lane >> i * bits & 2**bits - 1 for lane in lanes] for i in range(16)])


def butterflies(*skews):
    matrix = np.ones((1, 1))
    for t in skews:
        matrix = np.kron([[1, t], [t, -1]], matrix)
    return matrix


def rotated_tile(tile, bits, seed, position, masks_zeros=False, hides=True):
    counter = mix(mix(seed + GAMMA)) + position * GAMMA
    lanes = struct.unpack("<16I", struct.pack("<8Q", *(mix(counter + i * GAMMA) for i in range(8))))
    signs = np.array([[1 - 2 * (lane >> i & 1) for lane in lanes] for i in range(32)])
    codes, (corners, levels) = codes_of(tile, bits), zip(*CORNERS[bits].items(), strict=True)
    unit = (levels[1] - levels[0]) / corners[1] if bits > 1 else 1
    scale, magnitudes = int.from_bytes(tile[-2:], "little"), codes % 2 ** (bits - 1)
    if is_masked := masks_zeros and scale % 2:
        scale, magnitudes = scale - 1, magnitudes // 2 * 2 + 0.5
    q = np.interp(magnitudes, corners, levels) / unit * (1 - 2 * (codes >> bits - 1))
    plain, skewed = butterflies(1, 1, 1, 1), butterflies(0.8, 0.71, 1, 1)
    values = signs[:16] * (skewed @ (plain @ (signs[16:] * (plain @ (plain @ q).T))).T)
    values *= 1 - codes % 2 * (is_masked and hides)
    return values * (1 + scale % 128 / 128) * 2.0 ** (scale // 128 - 255) * (scale > 0)


def minifloat_tile(tile, bits):
    codes, (mantissa, top) = codes_of(tile, bits), {8: (2, 29), 16: (9, 61)}[bits]
    exponents, fractions = np.divmod(codes % 2 ** (bits - 1), 2**mantissa)
    fractions = fractions / 2**mantissa
    sizes = np.where(exponents == 0, fractions, (1 + fractions) * 2.0 ** (exponents - 1))
    scale = 2.0 ** (int.from_bytes(tile[-2:], "little") - 127 - top)
    return sizes * scale * (1 - 2 * (codes >> bits - 1))


def decode_packet(stored):
    """For float32 packets with at most two axes."""
    _, _, _, axes, name_length, _, seed = struct.unpack_from("<4sBBBBQQ", stored)
    shape, at = struct.unpack_from(f"<{axes}Q", stored, 24), 24 + 8 * axes
    name, _, text = stored[at : at + name_length].decode().partition(":")
    settings = dict(item.split("=") for item in text.split(","))
    payload, count = stored[at + name_length : -8], math.prod(shape)
    tiles = range(-(-count // 256))
    if name in ("rotated", "masked", "minifloat"):
        bits = int(settings["bits"])
        size = 32 * bits + 2
        values = [
            minifloat_tile(payload[size * t :][:size], bits)
            if name == "minifloat"
            else rotated_tile(payload[size * t :][:size], bits, seed, 256 * t, name == "masked")
            for t in tiles
        ]
        rows = np.ravel(values)[:count].reshape(-1, shape[-1])
        if name != "rotated":
            return rows.reshape(shape)
        mask = np.unpackbits(np.frombuffer(payload[size * len(tiles) :], "u1"), bitorder="little")
        return (rows * (1 - mask[: len(rows), None])).reshape(shape)
    (norm,) = struct.unpack_from("<f", payload)
    if name == "onebit":
        levels = 1 - 2.0 * np.unpackbits(np.frombuffer(payload[4:], "u1"), bitorder="little")
    else:
        s = int(settings["levels"])
        bits = (2 * s).bit_length()
        steps = np.ravel([codes_of(payload[4 + 32 * bits * t :], bits) for t in tiles]) - s
        natural = np.sign(steps) * 2.0 ** (abs(steps) - s)
        levels = natural if settings["partition"] == "natural" else steps / s
    return (levels[:count] * norm).reshape(shape)
