"""Collective algorithms, each written once over the `Transport` interface."""
