"""Inner loops only. Callers validate; kernels trust their arguments."""
