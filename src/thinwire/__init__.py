"""Distributed training over slow links: the same loss for a fraction of the traffic."""

import lazy_loader

from thinwire.extras import is_installed as _is_installed

# The public names stand in __init__.pyi. Each loads on first use, so importing stays instant.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)

# `help` and `import *` load every listed name.
if not _is_installed("torch"):
    __all__ = [name for name in __all__ if name not in ("HashedEmbedding", "Hook", "register")]


def __dir__() -> list[str]:
    return list(__all__)
