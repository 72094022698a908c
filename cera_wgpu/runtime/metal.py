"""Asking Metal for a GPU's memory, through the Objective-C runtime."""

import ctypes
from collections.abc import Iterator
from ctypes import CFUNCTYPE, c_char_p, c_uint64, c_void_p
from typing import Any

from cera_wgpu.runtime.memory import Memory


def memories(name: str) -> Iterator[Memory]:
    """Yields the memory of each GPU of this name.

    The total is the working set that Metal recommends, which is less than a Mac's whole memory. What is free
    counts only this process's buffers, since macOS pages other programs out.
    """
    objc = ctypes.CDLL("/usr/lib/libobjc.A.dylib")
    metal = ctypes.CDLL("/System/Library/Frameworks/Metal.framework/Metal")
    objc.sel_registerName.restype = metal.MTLCopyAllDevices.restype = c_void_p

    def send(receiver: int, selector: bytes, result: Any, *numbers: int) -> Any:
        prototype = CFUNCTYPE(result, c_void_p, c_void_p, *[c_uint64] * len(numbers))
        return prototype(("objc_msgSend", objc))(receiver, objc.sel_registerName(selector), *numbers)

    devices = metal.MTLCopyAllDevices()
    try:
        for index in range(send(devices, b"count", c_uint64)):
            device = send(devices, b"objectAtIndex:", c_void_p, index)
            if send(send(device, b"name", c_void_p), b"UTF8String", c_char_p).decode() == name:
                total = send(device, b"recommendedMaxWorkingSetSize", c_uint64)
                yield Memory(total, max(total - send(device, b"currentAllocatedSize", c_uint64), 0))
    finally:
        send(devices, b"release", None)
