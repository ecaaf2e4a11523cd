"""Kernels of reductions, sparse coordinates and hashes."""
