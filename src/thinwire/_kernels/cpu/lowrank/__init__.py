"""Kernels for matrices and their low-rank factors."""
