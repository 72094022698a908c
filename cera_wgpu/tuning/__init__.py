"""Checking and timing kernels on the device at hand."""
