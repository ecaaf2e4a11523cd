"""Numba kernels, and the tools that they are built with."""
