"""Measuring each tensor's noise during training, and choosing the default's codes from it."""
