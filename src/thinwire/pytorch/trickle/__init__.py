"""Trickle's hooks. PyTorch averages gradients inside a machine, and they exchange the weights."""
