"""Distributed training over slow links: the same loss for a fraction of the traffic."""

import lazy_loader

# The public names stand in __init__.pyi. Each loads on first use, so importing stays instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
