"""Routines on sparse arrays in coordinate (COO) form; `thinwire.sparse` is their public face."""
