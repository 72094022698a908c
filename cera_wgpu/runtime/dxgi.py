"""Asking DXGI for an adapter's memory. The numbers and layouts are those of Windows' headers."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack
from ctypes import POINTER, Structure, byref, c_size_t, c_uint32, c_uint64, c_void_p, c_wchar
from itertools import count
from typing import Any
from uuid import UUID

from cera_wgpu.runtime.memory import Memory

_FACTORY_1 = UUID("770aae78-f26f-4dba-a829-253c83d1b387").bytes_le
_ADAPTER_3 = UUID("645967a4-1392-4310-a798-8053ce3e93fd").bytes_le
# Places in the tables of methods
_QUERY_INTERFACE, _RELEASE, _ENUM_ADAPTERS, _GET_DESC, _QUERY_VIDEO_MEMORY_INFO = 0, 2, 7, 8, 14


class _Description(Structure):
    _fields_ = (
        ("name", c_wchar * 128),
        ("vendor_id", c_uint32),
        ("device_id", c_uint32),
        ("subsystem_and_revision", c_uint32 * 2),
        ("dedicated_video", c_size_t),
        ("dedicated_system", c_size_t),
        ("shared_system", c_size_t),
        ("luid", c_uint32 * 2),
    )


def _succeeds(interface: c_void_p, method: int, *arguments: Any) -> bool:
    address = ctypes.cast(interface, POINTER(POINTER(c_void_p)))[0][method]
    return bool(ctypes.CFUNCTYPE(ctypes.c_int32)(address)(interface, *arguments) >= 0)


def memories(ids: tuple[int, int], shared: bool) -> Iterator[Memory]:
    """Yields the memory of each adapter with these vendor and device ids.

    An adapter whose memory is `shared` with the host has Windows' share of that as well as its own.
    """
    factory = c_void_p()
    if ctypes.CDLL("dxgi.dll").CreateDXGIFactory1(_FACTORY_1, byref(factory)) < 0:
        return
    with ExitStack() as releases:
        releases.callback(_succeeds, factory, _RELEASE)
        for index in count():
            adapter, newer, about = c_void_p(), c_void_p(), _Description()
            if not _succeeds(factory, _ENUM_ADAPTERS, index, byref(adapter)):
                return
            releases.callback(_succeeds, adapter, _RELEASE)
            if not _succeeds(adapter, _GET_DESC, byref(about)) or (about.vendor_id, about.device_id) != ids:
                continue
            free, usage = None, (c_uint64 * 4)()  # the budget, what is in use, and two about reservations
            if _succeeds(adapter, _QUERY_INTERFACE, _ADAPTER_3, byref(newer)):
                releases.callback(_succeeds, newer, _RELEASE)
                if _succeeds(newer, _QUERY_VIDEO_MEMORY_INFO, 0, 0, usage):  # node 0's local memory
                    free = max(usage[0] - usage[1], 0)
            system = about.dedicated_system + about.shared_system
            yield Memory(about.dedicated_video + shared * system, free, None if shared else system)
