"""Kernels of top-k and random-k."""
