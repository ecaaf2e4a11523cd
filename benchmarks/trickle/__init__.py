"""Trickle against DiLoCo, on links 10 to 1,000 times slower than the computing."""
