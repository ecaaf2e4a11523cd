"""The same random numbers in every run, whichever tests came before."""

import random
import secrets
import sys
import threading


def seed_everything(patch=setattr):
    """Seed PyTorch, and the draws of codecs that are given no seed, each thread's on its own."""
    generators = {}

    def randbits(count):
        name = threading.current_thread().name
        return generators.setdefault(name, random.Random(name)).getrandbits(count)

    patch(secrets, "randbits", randbits)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(0)
