"""Codecs and the wire format."""

# Importing a codec registers its name.
from thinwire.codecs import cast, dither, factors, minifloat, onebit, randomk, rotated, topk

__all__ = ["cast", "dither", "factors", "minifloat", "onebit", "randomk", "rotated", "topk"]
