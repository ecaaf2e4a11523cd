"""The PyTorch layer: hooks and modules, with no arithmetic of their own."""
