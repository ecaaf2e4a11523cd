"""Kernels of the codecs that store every value."""
