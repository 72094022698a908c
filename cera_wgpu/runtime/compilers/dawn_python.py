"""Tint inside the Dawn of `dawn-python`, whose shader cache is the only way out for SPIR-V."""

import ctypes
import importlib
import struct
from collections.abc import Callable
from typing import Any

from cera_wgpu.errors import CompileError
from cera_wgpu.runtime.compilers.spirv import MAGIC

TOGGLES = (
    "allow_unsafe_apis",
    "disable_polyfills_on_integer_div_and_mod",
    "disable_robustness",
    "disable_symbol_renaming",
    "disable_workgroup_init",
    "polyfill_packed_4x8_dot_product",  # wgpu 0.25 does not enable Vulkan's integer dot products
)
# These would use extensions that wgpu does not enable either.
TOGGLES_OFF = ("use_vulkan_zero_initialize_workgroup_memory_extension", "vulkan_use_storage_input_output_16")


class Dawn:
    """A Vulkan device that only ever builds pipelines. One thread at a time may use it."""

    def __init__(self) -> None:
        c = self._c = importlib.import_module("pydawn.webgpu")
        descriptor = c.WGPUInstanceDescriptor()
        descriptor.features.timedWaitAnyEnable = True
        self._instance = c.wgpuCreateInstance(descriptor)
        options = c.WGPURequestAdapterOptions(
            backendType=c.WGPUBackendType_Vulkan,
            powerPreference=c.WGPUPowerPreference_HighPerformance,
            featureLevel=c.WGPUFeatureLevel_Core,
        )
        adapter = self._request(c.wgpuInstanceRequestAdapter2, "RequestAdapter", self._instance, options)
        blobs: list[bytes] = []
        self._blobs = blobs
        self._descriptor = self._describe(adapter, blobs.append)  # it owns the callbacks
        self._device = self._request(c.wgpuAdapterRequestDevice2, "RequestDevice", adapter, self._descriptor)

    def _describe(self, adapter: Any, store: Callable[[bytes], None]) -> Any:
        c = self._c
        kinds = dict(c.WGPUDawnCacheDeviceDescriptor._fields_)
        cache = c.WGPUDawnCacheDeviceDescriptor(
            chain=c.WGPUChainedStruct(sType=c.WGPUSType_DawnCacheDeviceDescriptor),
            loadDataFunction=kinds["loadDataFunction"](lambda *_: 0),
            storeDataFunction=kinds["storeDataFunction"](
                lambda key, key_size, blob, size, _: store(ctypes.string_at(blob, size))
            ),
        )
        toggles = c.WGPUDawnTogglesDescriptor(
            c.WGPUChainedStruct(next=self._link(cache), sType=c.WGPUSType_DawnTogglesDescriptor),
            len(TOGGLES),
            _strings(*TOGGLES),
            len(TOGGLES_OFF),
            _strings(*TOGGLES_OFF),
        )
        wanted = c.WGPUFeatureName_ShaderF16, c.WGPUFeatureName_Subgroups, c.WGPUFeatureName_SubgroupsF16
        features = [feature for feature in wanted if c.wgpuAdapterHasFeature(adapter, feature)]
        offered = c.WGPUSupportedLimits()
        c.wgpuAdapterGetLimits(adapter, offered)
        return c.WGPUDeviceDescriptor(
            nextInChain=self._link(toggles),
            requiredFeatureCount=len(features),
            requiredFeatures=(c.WGPUFeatureName * len(features))(*features),
            requiredLimits=ctypes.pointer(c.WGPURequiredLimits(limits=offered.limits)),
        )

    def _link(self, extension: Any) -> Any:
        return ctypes.cast(ctypes.pointer(extension), ctypes.POINTER(self._c.WGPUChainedStruct))

    def _call(self, function: Any, kind: str, *arguments: Any) -> tuple[Any, str]:
        """Waits for a call that reports through a callback. Gives its result and its message."""
        c, answers = self._c, []
        callback = getattr(c, f"WGPU{kind}Callback2")(
            lambda status, result, text, *_: answers.append(
                (result, ctypes.string_at(text.data, text.length).decode() if text.data else "")
            )
        )
        info = getattr(c, f"WGPU{kind}CallbackInfo2")(mode=c.WGPUCallbackMode_WaitAnyOnly, callback=callback)
        future = c.WGPUFutureWaitInfo(future=function(*arguments, info))
        c.wgpuInstanceWaitAny(self._instance, 1, future, 2**64 - 1)
        return answers[0]

    def _request(self, function: Any, kind: str, *arguments: Any) -> Any:
        handle, message = self._call(function, kind, *arguments)
        if not handle:
            raise CompileError(f"Tint cannot start, because Dawn cannot use Vulkan: {message}")
        return handle

    def read(self, spirv: bytes) -> str:
        """What Dawn has against a SPIR-V module, if anything."""
        c, device = self._c, self._device
        words = (ctypes.c_uint32 * (len(spirv) // 4)).from_buffer_copy(spirv)
        chain = c.WGPUChainedStruct(sType=c.WGPUSType_ShaderSourceSPIRV)
        source = c.WGPUShaderSourceSPIRV(chain=chain, codeSize=len(words), code=words)
        c.wgpuDevicePushErrorScope(device, c.WGPUErrorFilter_Validation)
        module = c.wgpuDeviceCreateShaderModule(device, c.WGPUShaderModuleDescriptor(self._link(source)))
        c.wgpuShaderModuleRelease(module)
        return self._call(c.wgpuDevicePopErrorScope2, "PopErrorScope", device)[1]

    def spirv(self, wgsl: str, entry: str) -> bytes:
        """Tint's SPIR-V. Its bindings are renumbered."""
        c, device = self._c, self._device
        code, name = ctypes.create_string_buffer(wgsl.encode()), ctypes.create_string_buffer(entry.encode())
        source = c.WGPUShaderSourceWGSL(
            c.WGPUChainedStruct(sType=c.WGPUSType_ShaderSourceWGSL), c.WGPUStringView(code, len(code) - 1)
        )
        self._blobs.clear()
        c.wgpuDevicePushErrorScope(device, c.WGPUErrorFilter_Validation)
        module = c.wgpuDeviceCreateShaderModule(device, c.WGPUShaderModuleDescriptor(self._link(source)))
        state = c.WGPUComputeState(module=module, entryPoint=c.WGPUStringView(name, len(name) - 1))
        pipeline = c.wgpuDeviceCreateComputePipeline(device, c.WGPUComputePipelineDescriptor(compute=state))
        error, message = self._call(c.wgpuDevicePopErrorScope2, "PopErrorScope", device)
        c.wgpuComputePipelineRelease(pipeline)
        c.wgpuShaderModuleRelease(module)
        if error != c.WGPUErrorType_NoError:
            raise CompileError(message)
        for blob in self._blobs:  # one is a count of words and then the words; the others are the driver's
            if blob[8:12] == MAGIC:
                return blob[8 : 8 + 4 * struct.unpack_from("<Q", blob)[0]]
        raise CompileError("Dawn cached no SPIR-V; the [spirv] extra names the dawn-python release that does")


def _strings(*texts: str) -> Any:
    buffers: list[Any] = [ctypes.create_string_buffer(text.encode()) for text in texts]
    return (ctypes.POINTER(ctypes.c_char) * len(texts))(*buffers)
