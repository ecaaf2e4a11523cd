"""Whole models in one packet: nested dicts, lists and tuples of arrays."""
