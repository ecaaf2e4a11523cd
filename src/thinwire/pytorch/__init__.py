"""The PyTorch layer: hooks and modules, with no arithmetic of their own."""

from thinwire import extras

extras.require("torch", "This part of thinwire")
