"""Devices, buffers, compile routes and the command stream."""
