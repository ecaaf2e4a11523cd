"""Triton kernels. Each module mirrors its namesake in `cpu`, operation for operation."""
