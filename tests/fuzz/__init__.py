"""Fuzzers for all that thinwire parses. `make fuzz` runs them; the tests run a slice of each.

A fuzzer takes `quick`, which keeps it to a few kernels, and returns a function that tries one case
from a random generator and names the outcome. Any exception from that function is a fault.
"""
