"""Codecs and the wire format."""
