"""Recording a function's launches once, and replaying them."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from cera_wgpu.errors import DeviceError, FormatError, MixedDevicesError
from cera_wgpu.formats import host
from cera_wgpu.formats.storage import Layout, lay_out
from cera_wgpu.ops import assertions, fusion
from cera_wgpu.ops.arguments import register
from cera_wgpu.ops.copies import packed
from cera_wgpu.ops.launch import device_of
from cera_wgpu.ops.snapshot import PLAIN, Snapshot, is_array
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.executor import ESCAPED, recorder
from cera_wgpu.runtime.memory import Allocation
from cera_wgpu.runtime.recording import Recording
from cera_wgpu.tensor import Tensor, array

P = ParamSpec("P")
R = TypeVar("R")
SIGNATURES = 64  # kept for each function; the least recently used goes first


def compile(fn: Callable[P, R]) -> Callable[P, R]:
    """Records fn's launches once for each signature, and replays them on later calls.

    A signature is the shapes and dtypes of the arrays and Tensors among the arguments, also inside tuples,
    lists and dicts, and the values of the other arguments. If the contents of an object among them, or of a
    method's `self`, have changed, fn is recorded again. If fn itself changes them, every call runs it, as a
    replay could not repeat that. What fn reads from its closure or from globals is a constant.
    """

    @functools.lru_cache(SIGNATURES)
    def recorded(signature: Hashable) -> list[tuple[Snapshot | None, _Replay]]:
        """Empty until a call with this signature has been recorded."""
        return []

    @functools.wraps(fn)
    def compiled(*args: P.args, **kwargs: P.kwargs) -> R:
        if recorder.get():  # inside another compiled function, or `explain`
            with fusion.fusing():
                inner: R = _rebuilt(fn(*args, **kwargs), _computed)
            return inner
        arrays: list[Any] = []
        objects: list[object] = [] if isinstance(fn, FunctionType) else [fn]
        entry = recorded(_signature((args, kwargs), arrays, objects))
        now = Snapshot(objects) if objects else None
        result: R
        if now and now.has_iterator:
            result = _run_eagerly(fn, args, kwargs, device_of(arrays))
            return result
        then, replay = next(iter(entry), (None, None))
        if not replay or (now and then and now.state != then.state and not replay.changes_arguments):
            replay = _record(fn, (args, kwargs), arrays)
            entry[:] = [(now, replay)]
        if replay.changes_arguments:
            before = _given(fn, args, kwargs)
            result = _run_eagerly(fn, args, kwargs, replay.device)
            if _given(fn, args, kwargs).state == before.state:  # as after filling a cache once
                entry.clear()
        else:
            result = replay.run(arrays)
        return result

    return compiled


def _given(fn: Callable[..., Any], args: Any, kwargs: Any) -> Snapshot:
    """A method's `self` counts as an argument, and a function's closure does not."""
    return Snapshot((None if isinstance(fn, FunctionType) else fn, args, kwargs))


def _run_eagerly(fn: Callable[..., Any], args: Any, kwargs: Any, device: Device | None) -> Any:
    """Calls fn with the caller's own containers. Arrays outside them become Tensors, as in a recording."""

    def uploaded(value: Any) -> Any:
        if isinstance(value, Tensor) or not is_array(value):
            return value
        values = host.numbers(value)
        tensor = array(values, device=device)
        register(tensor, lambda: values)
        return tensor.viewed_as(tensor.layout._replace(from_host=True))

    return fn(*map(uploaded, args), **{name: uploaded(value) for name, value in kwargs.items()})


def _signature(value: Any, arrays: list[Any], objects: list[object]) -> Hashable:
    """Also collects the arrays, in the order in which `_rebuilt` meets them, and the other objects."""
    if isinstance(value, Tensor):
        arrays.append(value)
        return _replayed_layout(value), value.device
    if isinstance(value, tuple | list):
        return type(value), *[_signature(item, arrays, objects) for item in value]
    if isinstance(value, dict):
        return dict, *[(key, _signature(item, arrays, objects)) for key, item in value.items()]
    if is_array(value):
        arrays.append(values := host.numbers(value))
        return values.shape, host.natural_format(values)
    try:
        hash(value)
    except TypeError:
        raise FormatError(f"a compiled function needs arrays or hashable arguments, got {value!r}") from None
    kind: object = type(value)
    if isinstance(value, float | np.floating):
        return kind, repr(value)  # so that NaN equals itself, and the two zeros differ
    if not isinstance(value, PLAIN):
        objects.append(value)
    return kind, value


def _replayed_layout(tensor: Tensor) -> Layout:
    """Returns an argument's layout in the recording. Slices are packed, so that they share a recording."""
    layout = tensor.layout
    if layout.whole:
        return layout
    shape = tuple(layout.shape[axis] for axis in layout.blocks_last)
    return lay_out(layout.format, shape, tensor.device.profile.binding_bytes).permuted(layout.blocks_last)


def _is_constant(tensor: Tensor) -> bool:
    return tensor.shards[0].pool is tensor.device.executor.pool


def _computed(value: Any) -> Any:
    return fusion.computed(value) if isinstance(value, Tensor) else value


def _as_result(value: Any) -> Any:
    """Computes a result. A slice of an intermediate one is packed, so that only the slice is copied out."""
    if isinstance(value, Tensor) and not _is_constant(value) and not value.layout.whole:
        return packed(value)
    return _computed(value)


def _own_copy(value: Any) -> Any:
    """A caller may write to an array that it gets."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    """Copies nested tuples, lists and dicts, applying `change` to each array and Tensor."""
    if isinstance(value, tuple | list):
        items = [_rebuilt(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {key: _rebuilt(item, change) for key, item in value.items()}
    return change(value) if is_array(value) else value


def _record(fn: Callable[..., Any], arguments: Any, arrays: list[Any]) -> "_Replay":
    try:
        return _Replay(fn, arguments, arrays, device_of(arrays) if arrays else None)
    except MixedDevicesError as error:
        # Arrays alone name no device. They belong on that of the Tensors which fn combines them with.
        others = [
            device for device in error.devices if isinstance(device, Device) and device is not device_of([])
        ]
        if not arrays or not others or any(isinstance(value, Tensor) for value in arrays):
            raise
    return _Replay(fn, arguments, arrays, others[0])


class _Replay:
    """A recorded call. Arguments are copied into its buffers and results out, so no bind group changes."""

    def __init__(
        self, fn: Callable[..., Any], arguments: Any, arrays: list[Any], device: Device | None
    ) -> None:
        self._recording = Recording()
        self._placeholders = [self._placeholder(value, device) for value in arrays if device]
        self._copied: dict[Allocation, weakref.ref[Allocation]] = {}
        self._arrays: list[Any] = []  # those of the replay in progress
        for i, placeholder in enumerate(self._placeholders):
            if placeholder.layout.from_host:
                register(placeholder, functools.partial(self._arrays.__getitem__, i))
        waiting: Iterator[Tensor] = iter(self._placeholders)
        args, kwargs = _rebuilt(arguments, lambda _: next(waiting))
        before = _given(fn, args, kwargs)
        try:
            with self._recording.active(), fusion.fusing(), assertions.collecting() as conditions:
                self._results = _rebuilt((fn(*args, **kwargs), conditions), _as_result)
        finally:
            self.changes_arguments = _given(fn, args, kwargs).state != before.state
            if self.changes_arguments:  # they may now hold Tensors that exist only in the recording
                before.restore()
        self.device = device

    def _placeholder(self, value: Any, device: Device) -> Tensor:
        layout: Layout
        if isinstance(value, Tensor):
            layout = _replayed_layout(value)
        else:
            layout = lay_out(host.natural_format(value), value.shape, device.profile.binding_bytes)
            layout = layout._replace(from_host=True)
        with device.stream.lock, device.stream.checked():
            arena = self._recording.arena(device.executor)
            return Tensor(device, layout, tuple(map(arena.allocate, layout.shard_bytes())))

    def run(self, arrays: list[Any]) -> Any:
        result, conditions = self._replay(arrays)
        for condition, message in conditions:
            assertions.require(condition, message)
        return result

    def _replay(self, arrays: list[Any]) -> Any:
        executor = self._recording.executor
        if executor is None:
            return _rebuilt(self._results, _own_copy)
        stream = executor.stream

        def copied_out(value: Any) -> Any:
            if not isinstance(value, Tensor) or _is_constant(value):
                return _own_copy(value)
            shards = tuple(executor.pool.allocate(shard.size) for shard in value.shards)
            for source, target in zip(value.shards, shards):
                stream.copy(source.buffer, target.buffer, source.size)
            return Tensor(value.device, value.layout._replace(from_host=False), shards)

        with stream.lock, stream.checked():
            for value, placeholder in zip(arrays, self._placeholders):
                tensor = value if isinstance(value, Tensor) else array(value, device=placeholder.device)
                if tensor.layout is not placeholder.layout and not tensor.layout.whole:
                    tensor = packed(tensor)
                for source, target in zip(tensor.shards, placeholder.shards):
                    if source.pool is not executor.pool:
                        raise DeviceError(ESCAPED)
                    if target not in self._copied or self._copied[target]() is not source:
                        self._copied.pop(target, None)
                        stream.copy(source.buffer, target.buffer, source.size)
                        self._copied[target] = weakref.ref(source)
            try:
                self._arrays[:] = arrays
                self._recording.replay()
            finally:
                self._arrays.clear()
            return _rebuilt(self._results, copied_out)
