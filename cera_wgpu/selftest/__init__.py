"""Checks the kernels that a device gets against NumPy."""
