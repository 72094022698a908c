"""Every use of wgpu-py's private names. `wgpudawn` mirrors them, so one class serves both runtimes."""

import ctypes
import importlib
import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cache, partial
from operator import attrgetter
from typing import Any

from cera_wgpu.errors import DeviceError

Command = tuple[Any, Any, Any, Any, int, Any]
"""(pipeline, bind group, x, y, z, owners), or for a copy (None, source, target, offsets, size, owners).

The handles are from `Backend.argument`, or for a copy `Backend.raw`. `owners` keeps their wrappers alive.
"""

_DAWN_TOGGLES = (
    "allow_unsafe_apis",
    "disable_polyfills_on_integer_div_and_mod",
    "disable_workgroup_init",
    "use_vulkan_memory_model",
    "vulkan_enable_f16_on_nvidia",
    "disable_robustness",
)

_FUNCTIONS = (
    "BufferGetConstMappedRange",
    "BufferGetMappedRange",
    "BufferMapAsync",
    "BufferUnmap",
    "CommandBufferRelease",
    "CommandEncoderBeginComputePass",
    "CommandEncoderCopyBufferToBuffer",
    "CommandEncoderFinish",
    "CommandEncoderRelease",
    "ComputePassEncoderDispatchWorkgroups",
    "ComputePassEncoderEnd",
    "ComputePassEncoderRelease",
    "ComputePassEncoderSetBindGroup",
    "ComputePassEncoderSetPipeline",
    "DeviceCreateCommandEncoder",
    "QueueOnSubmittedWorkDone",
    "QueueSubmit",
)
_NAMES = (
    "GPU",
    "GPUShaderModule",
    "error_handler.log_error",
    "ffi",
    "lib.WGPUCallbackMode_AllowProcessEvents",
    "lib.WGPUMapAsyncStatus_Success",
    *(f"{library}.wgpu{function}" for library in ("lib", "libf") for function in _FUNCTIONS),
)
_DAWN_NAMES = ("error_handler.pending", "libf._make_function_copies")


class Signal:
    """Something that the runtime reports later, during a poll. `statuses` is empty until then."""

    __slots__ = ("callback", "statuses")

    def __init__(self, ffi: Any) -> None:
        self.statuses: list[int] = []
        # A builtin runs no bytecode, so Ctrl-C cannot strike inside the callback and be lost with the news.
        # The callback's other arguments, which differ between releases, are left unread.
        self.callback = ffi.callback("void(int)", self.statuses.append)


class _ThreadErrors(threading.local):
    """Stands for wgpudawn's one list of errors to raise, from which a thread would take another's."""

    def __init__(self) -> None:
        self.errors: list[Any] = []
        self.append, self.clear = self.errors.append, self.errors.clear

    def __bool__(self) -> bool:
        return bool(self.errors)

    def __getitem__(self, index: Any) -> Any:
        return self.errors[index]


def _parse_types_quickly(parser: Any) -> None:
    """To parse one type's name, cffi declares every type again, which is slow with wgpu's hundreds."""

    def parse(source: str) -> Any:
        words, brief = set(re.findall(r"\w+", source)), copy(parser)
        brief._declarations = {k: v for k, v in parser._declarations.items() if k.split()[-1] in words}
        return type(parser)._parse(brief, source)

    parser._parse = parse


class Backend:
    """wgpu-native or Dawn."""

    def __init__(self, dawn: bool) -> None:
        # Mesa's device-select layer only reorders adapters, and complains on a machine with no desktop.
        os.environ.setdefault("NODEVICE_SELECT", "1")
        self.dawn = dawn
        package, name = ("wgpudawn", "dawn") if dawn else ("wgpu", "wgpu_native")
        try:
            self.package = importlib.import_module(package)
        except ImportError as error:
            raise DeviceError("the dawn route needs an extra: pip install 'cera-wgpu[dawn]'") from error
        try:
            self._api = importlib.import_module(f"{package}.backends.{name}._api")
            self._extras = importlib.import_module(f"{package}.backends.{name}.extras")
        except (ImportError, OSError) as error:
            raise self._unsupported(error) from error
        self.require(self._api, _NAMES + _DAWN_NAMES * dawn)
        self.require(self._extras, ("set_instance_extras", "get_adapter_properties") * dawn)
        self._ffi, self._lib, self._checked = self._api.ffi, self._api.lib, self._api.libf
        if hasattr(getattr(self._ffi, "_parser", None), "_declarations"):  # Dawn's types are precompiled
            _parse_types_quickly(self._ffi._parser)
        self._signals: set[Signal] = set()  # the runtime holds only a pointer to each callback
        self._thread = threading.local()
        # These are called for every dispatch. ctypes without argument types takes 60% of cffi's time.
        self._pass_calls = [
            ctypes.PYFUNCTYPE(None)(self._address(getattr(self._lib, f"wgpuComputePassEncoder{name}")))
            for name in ("SetPipeline", "SetBindGroup", "DispatchWorkgroups")
        ]
        self._watch_for_losses()
        # wgpu warns that such buffers are slow on a discrete GPU, but only those in host memory are mappable.
        logging.getLogger(package).addFilter(lambda record: "MAPPABLE_PRIMARY" not in record.getMessage())
        if dawn:
            self._api.error_handler.pending = _ThreadErrors()
            self._checked._make_function_copies(self._lib)  # each has the list bound to it
            self._extras.set_instance_extras(
                enable_toggles=list(_DAWN_TOGGLES), disable_toggles=["timestamp_quantization"]
            )

    def require(self, owner: Any, names: Iterable[str]) -> None:
        """Raises DeviceError unless each dotted name exists, rather than fail in the midst of work."""
        for name in names:
            try:
                attrgetter(name)(owner)
            except AttributeError:
                raise self._unsupported(f"it has no {name}") from None

    def _unsupported(self, reason: object) -> DeviceError:
        return DeviceError(
            f"this cera-wgpu cannot use {self.package.__name__} {self.package.__version__}: {reason}. "
            f"For a release that it supports, run pip install --upgrade 'cera-wgpu{'[dawn]' * self.dawn}'"
        )

    def open(self, adapter: Any, features: list[str], limits: dict[str, int]) -> Any:
        device = adapter.request_device_sync(required_features=features, required_limits=limits)
        self.require(device, ("_internal", "_poll", "queue._internal", *["_lost_promise._state"] * self.dawn))
        return device

    def binds_host_memory(self, device: Any) -> bool:
        return ("host-mapped-pointer" if self.dawn else "mappable-primary-buffers") in device.features

    def host_buffer(self, device: Any, size: int, usage: int) -> Any:
        """A buffer in the host's memory, which kernels read across the bus."""
        if self.dawn:
            memory = self._extras.allocate_host_memory(device, size)
            return self._extras.create_buffer_from_host_memory(device, memory, usage=usage)
        return device.create_buffer(size=size, usage=usage | 1)  # MAP_READ, which asks for cached host memory

    def _watch_for_losses(self) -> None:
        """wgpu-py only logs a lost device, on the thread whose call noticed."""
        log = self._api.error_handler.log_error

        def notice(message: str) -> None:
            if "device was lost" in message:
                self._thread.loss = " ".join(message.split())
            log(message)

        self._api.error_handler.log_error = notice

    def take_loss(self, device: Any) -> str | None:
        """Why the device was lost, if that came to light during this thread's calls since the last look."""
        loss: str | None = self._thread.__dict__.pop("loss", None)
        if self.dawn:  # where a poll of one device brings the news of all
            return None if device._lost_promise._state == "pending" else loss or "Dawn reports it lost."
        return loss

    def abandon(self) -> None:
        """Frees nothing from now on. A forked child would free its parent's memory, or hang."""
        for owner in self.package.GPUObjectBase, self.package.GPUAdapter:
            owner.__del__ = lambda _: None

    def adapters(self) -> list[Any]:
        return list(self._api.GPU().enumerate_adapters_sync())

    def matrix_configs(self, adapter: Any) -> list[dict[str, Any]]:
        properties = self._extras.get_adapter_properties(adapter) if self.dawn else {}
        return list(properties.get("subgroup_matrix_configs", ()))

    @staticmethod
    def raw(wrapper: Any) -> Any:
        return wrapper._internal

    def _address(self, pointer: Any) -> int:
        return int(self._ffi.cast("uintptr_t", pointer))

    def argument(self, wrapper: Any) -> Any:
        """The handle of a pipeline or a bind group, as `encode` passes it on."""
        return ctypes.c_void_p.from_param(self._address(wrapper._internal))

    @property
    def has_unchecked(self) -> bool:
        return not self.dawn and hasattr(self._lib, "wgpuDeviceCreateShaderModuleTrusted")

    def unchecked_module(self, device: Any, wgsl: str) -> Any:
        """A shader module without naga's bounds checks and loop counters."""
        code = self._ffi.new("char[]", wgsl.encode())
        source = self._ffi.new("WGPUShaderSourceWGSL *")
        source.chain.sType = self._lib.WGPUSType_ShaderSourceWGSL
        source.code.data, source.code.length = code, len(code) - 1
        descriptor = self._ffi.new("WGPUShaderModuleDescriptor *")
        descriptor.nextInChain = self._ffi.cast("WGPUChainedStruct *", source)
        handle = self._checked.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0)
        return self._api.GPUShaderModule("", handle, device)

    def passthrough_module(self, device: Any, spirv: bytes) -> Any:
        """A shader module that Vulkan gets as it is."""
        words = self._ffi.from_buffer("uint32_t[]", spirv)
        descriptor = self._ffi.new("WGPUShaderModuleDescriptorSpirV *")
        descriptor.sourceSize, descriptor.source = len(words), words
        handle = self._checked.wgpuDeviceCreateShaderModuleSpirV(device._internal, descriptor)
        return self._api.GPUShaderModule("", handle, device)

    def encode(self, device: Any, commands: Sequence[Command], queries: Any = None) -> Any:
        """A command buffer. Each pair of `queries` times one dispatch, and the last pair all the rest."""
        set_pipeline, set_group, dispatch = self._pass_calls
        lib, owned, null = self._lib, self._ffi.gc, self._ffi.NULL
        encoder = owned(
            self._checked.wgpuDeviceCreateCommandEncoder(device._internal, null),
            lib.wgpuCommandEncoderRelease,
        )
        compute = inside = None
        current = null  # the pipeline that the next dispatch need not set
        timed, stamps = 0, queries.count if queries else 0
        try:
            for pipeline, a, b, c, d, _ in commands:
                if pipeline is not current:
                    if compute is not None and (pipeline is None or timed < stamps):
                        compute, ended, current = None, compute, null
                        self._end(ended)
                    if pipeline is None:
                        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, a, c[0], b, c[1], d)
                        continue
                    if compute is None:
                        compute = self._begin(encoder, queries, timed)
                        inside = ctypes.c_void_p.from_param(self._address(compute))
                        timed += 2
                    set_pipeline(inside, pipeline)
                    current = pipeline if timed >= stamps else null
                set_group(inside, 0, a, None, None)  # no dynamic offsets; the first None is a size_t of 0
                dispatch(inside, b, c, d)
        finally:
            if compute is not None:
                self._end(compute)
        return owned(self._checked.wgpuCommandEncoderFinish(encoder, null), lib.wgpuCommandBufferRelease)

    def _begin(self, encoder: Any, queries: Any, first: int) -> Any:
        descriptor = self._ffi.new("WGPUComputePassDescriptor *")
        if queries:
            writes = self._ffi.new(self._ffi.typeof(descriptor.timestampWrites))
            writes.querySet = queries._internal
            writes.beginningOfPassWriteIndex, writes.endOfPassWriteIndex = first, first + 1
            descriptor.timestampWrites = writes
        return self._lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)

    def _end(self, compute: Any) -> None:
        self._checked.wgpuComputePassEncoderEnd(compute)
        self._lib.wgpuComputePassEncoderRelease(compute)

    def submitter(self, queue: Any, commands: Any) -> Callable[[], None]:
        """The call that submits a command buffer, which the caller keeps alive. It runs no bytecode."""
        handles = self._ffi.new("WGPUCommandBuffer[]", [commands])
        return partial(self._lib.wgpuQueueSubmit, queue._internal, 1, handles)

    def nanoseconds_a_tick(self, queue: Any) -> float:
        period = getattr(self._lib, "wgpuQueueGetTimestampPeriod", None)
        return float(period(queue._internal)) if period else 1.0

    def _signal(self, kind: str) -> tuple[Signal, Any]:
        signal = Signal(self._ffi)
        self._signals.add(signal)
        info = self._ffi.new(f"{kind}Info *")
        info.mode = self._lib.WGPUCallbackMode_AllowProcessEvents
        info.callback = self._ffi.cast(kind, signal.callback)
        return signal, info

    def when_done(self, queue: Any) -> Signal:
        """Signals the end of everything submitted so far."""
        signal, info = self._signal("WGPUQueueWorkDoneCallback")
        self._lib.wgpuQueueOnSubmittedWorkDone(queue._internal, info[0])
        return signal

    def when_mapped(self, buffer: Any, size: int, writing: bool = False) -> Signal:
        signal, info = self._signal("WGPUBufferMapCallback")
        self._checked.wgpuBufferMapAsync(buffer._internal, 2 if writing else 1, 0, size, info[0])
        return signal

    def copy_mapped(self, buffer: Any, signal: Signal, target: memoryview) -> bool:
        """Fills `target` from a buffer whose mapping was signalled, and unmaps it. False if it had failed."""
        if signal.statuses != [self._lib.WGPUMapAsyncStatus_Success]:
            return False
        source = self._lib.wgpuBufferGetConstMappedRange(buffer._internal, 0, -(-len(target) // 4) * 4)
        self._ffi.memmove(target, source, len(target))
        self.unmap(buffer)
        return True

    def writable(self, buffer: Any, signal: Signal, size: int) -> memoryview | None:
        """The memory of a buffer whose mapping was signalled. It keeps the buffer alive. None on failure."""
        if signal.statuses != [self._lib.WGPUMapAsyncStatus_Success]:
            return None
        pointer = self._lib.wgpuBufferGetMappedRange(buffer._internal, 0, size)
        return memoryview(self._ffi.buffer(self._ffi.gc(pointer, lambda _: buffer), size))

    def unmap(self, buffer: Any) -> None:
        self._checked.wgpuBufferUnmap(buffer._internal)

    def poll(self, device: Any) -> None:
        """Delivers the signals that are due, without blocking."""
        device._poll()
        self._signals.difference_update([signal for signal in self._signals.copy() if signal.statuses])


@cache
def load(dawn: bool) -> Backend:
    return Backend(dawn)
