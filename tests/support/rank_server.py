"""Imported by the process from which ranks are forked, to pay once for what each would need."""

import gc
import importlib.util

from support.economy import economise

economise()
# DDP and the optimizers import torch._dynamo.
for name in "cloudpickle", "pytest", "torch._dynamo", "thinwire.pytorch.register":
    importlib.import_module(name)
if importlib.util.find_spec("torchft"):
    importlib.import_module("thinwire.integrations.torchft")
importlib.import_module("numba").njit(lambda: None)()  # the first compilation loads the compiler
gc.freeze()  # a collection in a rank would copy every page that these objects lie on
