"""Running the array routines on a given number of threads."""

import contextlib

import thinwire as tw


@contextlib.contextmanager
def threads(count):
    tw.set_threads(count)
    try:
        yield
    finally:
        tw.set_threads(None)
