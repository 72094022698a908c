"""Compiles kernels with other vendors' compilers. scripts/test-vendors runs it on each stand-in GPU."""
