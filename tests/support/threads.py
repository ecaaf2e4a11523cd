"""Running the array routines on a given number of threads."""

import contextlib
from unittest import mock

import thinwire as tw
from thinwire._kernels.cpu import crew, pool
from thinwire.arrays import reduce
from thinwire.codecs import api, recorded


@contextlib.contextmanager
def threads(count):
    tw.set_threads(count)
    try:
        yield
    finally:
        tw.set_threads(None)


def forget_programs():
    """They keep the constants that they were recorded with."""
    for cached in reduce._prepare, api._checked_form, recorded.decoder, recorded.stepper:
        cached.cache_clear()


@contextlib.contextmanager
def eager_threads(count):
    """Even the smallest job is cut into a share for each."""
    forget_programs()
    with (
        threads(count),
        mock.patch.object(pool, "MIN_BYTES_PER_THREAD", 1),
        mock.patch.multiple(crew, MIN_BYTES_PER_THREAD=1, LONG_JOB=1),
    ):
        try:
            yield
        finally:
            forget_programs()
