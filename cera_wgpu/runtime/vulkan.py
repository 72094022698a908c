"""Asking Vulkan itself what WebGPU does not tell. The numbers and layouts are the specification's."""

import ctypes
import json
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import Structure, byref, c_uint32, c_void_p, pointer
from typing import Any

from cera_wgpu.runtime.compilers import shader_cache
from cera_wgpu.runtime.memory import Memory

_APPLICATION_INFO, _INSTANCE_CREATE_INFO, _PROPERTIES_2 = 0, 1, 1000059001
_MEMORY_PROPERTIES_2, _MEMORY_BUDGET = 1000059006, 1000237000
_HEAP_COUNT, _HEAPS = 65, 66  # words of VkPhysicalDeviceMemoryProperties
_VERSION_1_3 = 1 << 22 | 3 << 12
_VENDOR_AND_DEVICE = slice(2, 4)  # words of VkPhysicalDeviceProperties
# Each fact's structure type, and its word in that structure.
_FACTS = {
    "int8_dot": (1000280001, 4),  # ShaderIntegerDotProductProperties: packed signed bytes are accelerated
    "smallest_subgroup": (1000225000, 0),  # SubgroupSizeControlProperties
    "largest_subgroup": (1000225000, 1),
    "most_subgroups": (1000225000, 2),  # in a workgroup, when their size is set
    "nvidia_cores": (1000154001, 0),  # ShaderSMBuiltinsPropertiesNV
    "amd_cores": (1000227000, 1),  # ShaderCoreProperties2AMD
    "arm_cores": (1000497001, 2),  # ShaderCoreBuiltinsPropertiesARM
}


class _Chained(Structure):
    """A structure whose members, after its type and its link, are read as words."""

    _fields_ = (("type", c_uint32), ("next", c_void_p), ("words", c_uint32 * 256))


class _InstanceInfo(Structure):
    _fields_ = (
        ("type", c_uint32),
        ("next", c_void_p),
        ("flags", c_uint32),
        ("application", ctypes.POINTER(_Chained)),
        ("layers_and_extensions", c_void_p * 4),
    )


def facts(info: Mapping[str, Any]) -> dict[str, int]:
    """Returns what an adapter's driver says of each fact, which is kept on disk. Empty if it cannot be asked.

    A fact that the driver does not know is zero.
    """
    ids = info["vendor_id"], info["device_id"]
    key = "vulkan", *_FACTS, ids, info["description"]
    return dict(
        json.loads(shader_cache.cached(key, lambda: json.dumps(facts_by_device().get(ids, {})).encode()))
    )


def facts_by_device() -> dict[tuple[int, ...], dict[str, int]]:
    """Returns the facts of each (vendor id, device id)."""
    with _physical_devices() as (vk, devices):
        return dict(_ask(vk.vkGetPhysicalDeviceProperties2, device) for device in devices)


def memories(ids: tuple[int, int], shared: bool) -> Iterator[Memory]:
    """Yields the memory of each GPU with these vendor and device ids.

    All heaps of a GPU whose memory is `shared` with the host are one pool. Another has its largest heap.
    """
    with _physical_devices() as (vk, devices):
        for device in devices:
            vk.vkGetPhysicalDeviceProperties2(device, byref(properties := _Chained(_PROPERTIES_2)))
            if tuple(properties.words[_VENDOR_AND_DEVICE]) != ids:
                continue
            budget = _Chained(_MEMORY_BUDGET)  # a driver without the extension leaves it zero
            memory = _Chained(_MEMORY_PROPERTIES_2, ctypes.addressof(budget))
            vk.vkGetPhysicalDeviceMemoryProperties2(device, byref(memory))
            limits = struct.unpack_from("32Q", budget.words)  # 16 budgets, and then what this process uses
            own: list[tuple[int, int]] = []
            hosts: list[tuple[int, int]] = []
            for i in range(memory.words[_HEAP_COUNT]):
                size, flags = struct.unpack_from("QI", memory.words, 4 * _HEAPS + 16 * i)
                free = max(limits[i] - limits[16 + i], 0) if any(limits) else size
                (own if shared or flags & 1 else hosts).append((size, free))
            total, free = map(sum, zip(*own)) if shared else max(own)
            yield Memory(total, free if any(limits) else None, max(hosts)[1] if hosts else None)


@contextmanager
def _physical_devices() -> Iterator[tuple[Any, list[c_void_p]]]:
    """Gives the loader and its devices, of which there are none if Vulkan cannot be asked."""
    application, instance = _Chained(_APPLICATION_INFO), c_void_p()
    application.words[7] = _VERSION_1_3  # after the names and versions of the application and its engine
    info = _InstanceInfo(_INSTANCE_CREATE_INFO, None, 0, pointer(application))
    try:
        vk = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
        failed = not hasattr(vk, "vkGetPhysicalDeviceProperties2") or vk.vkCreateInstance(
            byref(info), None, byref(instance)
        )
    except OSError:
        failed = True
    if failed:
        yield None, []
        return
    try:
        count, devices = c_uint32(64), (c_void_p * 64)()
        found = vk.vkEnumeratePhysicalDevices(instance, byref(count), devices) >= 0
        yield vk, list(map(c_void_p, devices[: count.value * found]))
    finally:
        vk.vkDestroyInstance(instance, None)


def _ask(properties_of: Any, device: c_void_p) -> tuple[tuple[int, ...], dict[str, int]]:
    answers = {}
    for name, (structure, word) in _FACTS.items():
        answer = _Chained(structure)  # a driver without the extension leaves it zero
        properties_of(device, byref(properties := _Chained(_PROPERTIES_2, ctypes.addressof(answer))))
        answers[name] = answer.words[word]
    return tuple(properties.words[_VENDOR_AND_DEVICE]), answers
