"""Asking Vulkan itself what WebGPU does not tell. The numbers and layouts are the specification's."""

import ctypes
import sys
from collections.abc import Mapping
from ctypes import Structure, byref, c_uint32, c_void_p, pointer
from typing import Any

from cera_wgpu.runtime.compilers import shader_cache

_APPLICATION_INFO, _INSTANCE_CREATE_INFO, _PROPERTIES_2, _DOT_PRODUCT_PROPERTIES = (
    0,
    1,
    1000059001,
    1000280001,
)
_VERSION_1_3 = 1 << 22 | 3 << 12
_VENDOR_AND_DEVICE = slice(2, 4)  # words of VkPhysicalDeviceProperties
_PACKED_SIGNED_ACCELERATED = 4  # a word of VkPhysicalDeviceShaderIntegerDotProductProperties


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


def accelerates_int8_dot(info: Mapping[str, Any]) -> bool:
    """What this adapter's driver says, which is kept on disk. True if it cannot be asked."""
    ids = info["vendor_id"], info["device_id"]
    key = "int8 dot", ids, info["description"]
    return shader_cache.cached(key, lambda: bytes([int8_dot_by_device().get(ids, True)])) == b"\1"


def int8_dot_by_device() -> dict[tuple[int, ...], bool]:
    """For each (vendor id, device id), whether dot products of packed signed bytes are accelerated."""
    try:
        vk = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
        properties_of = vk.vkGetPhysicalDeviceProperties2
    except (OSError, AttributeError):
        return {}
    application, instance = _Chained(_APPLICATION_INFO), c_void_p()
    application.words[7] = _VERSION_1_3  # after the names and versions of the application and its engine
    if vk.vkCreateInstance(
        byref(_InstanceInfo(_INSTANCE_CREATE_INFO, None, 0, pointer(application))), None, byref(instance)
    ):
        return {}
    try:
        count, devices = c_uint32(64), (c_void_p * 64)()
        if vk.vkEnumeratePhysicalDevices(instance, byref(count), devices) < 0:
            return {}
        answers = {}
        for device in devices[: count.value]:
            dots = _Chained(_DOT_PRODUCT_PROPERTIES)  # a driver without the extension leaves it zero
            properties = _Chained(_PROPERTIES_2, ctypes.addressof(dots))
            properties_of(c_void_p(device), byref(properties))
            answers[tuple(properties.words[_VENDOR_AND_DEVICE])] = bool(
                dots.words[_PACKED_SIGNED_ACCELERATED]
            )
        return answers
    finally:
        vk.vkDestroyInstance(instance, None)
