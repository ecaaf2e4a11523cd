"""Sparse arrays in coordinate form: `coords` of shape `(nnz, rank)`, `values` of `(nnz, ...)`."""

from thinwire.arrays.sparse.entries import coalesce, sort
from thinwire.arrays.sparse.indexing import ravel, unravel

__all__ = ["coalesce", "ravel", "sort", "unravel"]
