"""Scrambling 64-bit integers, for hashes and counter-based random bits."""

from thinwire._kernels.cpu.simd import Vector

# The step between SplitMix64's states: 2**64 divided by the golden ratio, made odd.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def mix64(bits: Vector) -> Vector:
    """SplitMix64's finaliser on uint64 lanes: one to one, and it maps only zero to zero."""
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)
