"""Tensors, and the ways to make one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from math import prod
from types import ModuleType
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cera_wgpu.errors import DeviceError, FormatError, ShapeError
from cera_wgpu.formats import host, indexing, quantizers, transfer
from cera_wgpu.formats.storage import Layout, check_shape, lay_out
from cera_wgpu.formats.table import BOOL, F32, Format, lookup
from cera_wgpu.runtime.device import Device, default_device
from cera_wgpu.runtime.memory import Allocation
from cera_wgpu.runtime.staging import Uploads

Operand: TypeAlias = "Tensor | ArrayLike"

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
"""Of the Python array API standard."""

_CALL_METHODS = {"sum", "prod", "mean", "var", "std", "max", "min", "amax", "amin", "any", "all", "argmax"}
_CALL_METHODS |= {"argmin", "cumsum", "cumprod", "clip", "round", "around", "repeat", "squeeze", "swapaxes"}


@cache
def _elementwise() -> Callable[..., "Tensor"]:
    """Imports `apply` on first use, because the operations import this module."""
    from cera_wgpu.ops.elementwise import apply

    return apply


def _apply(name: str, *operands: Operand) -> "Tensor":
    return _elementwise()(name, *operands)


def _operator(name: str, reflected: bool = False) -> Callable[["Tensor", Operand], "Tensor"]:
    return lambda self, other: _apply(name, other, self) if reflected else _apply(name, self, other)


def _method(name: str) -> Callable[..., "Tensor"]:
    """Returns a method that calls the function of this name in ops/methods.py."""

    def method(self: "Tensor", /, *args: Any, **kwargs: Any) -> "Tensor":
        result: Tensor = getattr(import_module("cera_wgpu.ops.methods"), name)(self, *args, **kwargs)
        return result

    method.__name__, method.__doc__ = name, f"Returns what `ndarray.{name}` does, as a Tensor."
    return method


def _left_out(name: str) -> property:
    return property(lambda self: getattr(import_module("cera_wgpu"), name))


def _is_numeric(value: object) -> bool:
    """Whether `==` compares it element by element. Others, such as None or a str, are just unequal."""
    return isinstance(value, int | float | list | tuple) or hasattr(value, "__array__")


class Tensor:
    """An immutable array on a device. `array`, `quantize`, `from_blocks` and the operations make them."""

    __slots__ = ("__weakref__", "_device", "layout", "shards")
    __array_ufunc__ = None  # so that `ndarray @ tensor` comes here

    def __init__(self, device: Device, layout: Layout, shards: tuple[Allocation, ...]) -> None:
        self._device, self.layout, self.shards = device, layout, shards

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis, in elements."""
        return self.layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.layout.shape)

    @property
    def dtype(self) -> str:
        """The GGML name of the format, in lower case."""
        return self.layout.format.name

    @property
    def device(self) -> Device:
        """The Device whose memory holds the values."""
        return self._device

    @property
    def nbytes(self) -> int:
        """The size in bytes that GGML gives the Tensor."""
        return self.size // self.layout.format.block * self.layout.format.block_bytes

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype!r})"

    def __str__(self) -> str:
        from cera_wgpu.ops.printing import text_of

        return text_of(self)

    def __format__(self, spec: str) -> str:
        return format(self._only("value"), spec) if spec else str(self)

    def numpy(self) -> NDArray[Any]:
        """Waits for the values, and returns them. Quantized and bf16 Tensors come back as float32."""
        from cera_wgpu.ops.readback import values_of

        return values_of(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise FormatError("a Tensor is on the device, so reading it always makes a copy")
        return np.asarray(self.numpy(), dtype)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        """NumPy's functions give NumPy's results, and do not call a Tensor's method of the same name."""
        if function.__name__ in _CALL_METHODS:
            args = tuple(map(_on_host, args))
            kwargs = {name: _on_host(value) for name, value in kwargs.items()}
        return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise FormatError(f"unknown api_version {api_version!r}; the latest is {API_VERSIONS[-1]}")
        return import_module("cera_wgpu")

    def to_device(self, device: Device, /, *, stream: None = None) -> "Tensor":
        """Returns the Tensor on a device, by way of the host."""
        return array(self, device=device)

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a copy on the host, with the values and the dtype of `numpy()`."""
        if options.get("copy") is False:
            raise BufferError("a Tensor is on the device, so exporting it always makes a copy")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU

    def tolist(self) -> Any:
        """Waits for the values, and returns them as nested lists of Python's numbers."""
        return self.numpy().tolist()

    def _only(self, what: str) -> Any:
        if self.size != 1:
            raise ShapeError(f"a Tensor of shape {self.shape} has no one {what}")
        return self.numpy().item()

    def item(self) -> Any:
        """Waits for the only element, and returns it as one of Python's numbers."""
        return self._only("value")

    def __index__(self) -> int:
        if self.shape or self.dtype != "i32":
            raise TypeError(f"only an i32 Tensor of shape () is an index, got {self!r}")
        return int(self)

    def __bool__(self) -> bool:
        return bool(self._only("truth value"))

    def __float__(self) -> float:
        return float(self._only("value"))

    def __int__(self) -> int:
        return int(self._only("value"))

    def to_blocks(self) -> bytes:
        """Returns GGML's bytes, bit for bit."""
        from cera_wgpu.ops.readback import blocks_of

        self.check_block_axis("to_blocks")
        return blocks_of(self).tobytes()

    def check_block_axis(self, use: str) -> None:
        if self.layout.block_axis != -1:
            raise FormatError(
                f"{use} needs the blocks of a {self.dtype} Tensor along its last axis; undo the .T"
            )

    def stored_form(self) -> tuple[NDArray[np.uint8], str, tuple[int, ...], tuple[int, ...]]:
        """Returns GGML's bytes, their dtype and shape, and the transpose that gives this Tensor."""
        from cera_wgpu.ops.readback import blocks_of

        rows = self.transpose(axes := self.layout.blocks_last)
        return blocks_of(rows), self.dtype, rows.shape, axes

    def viewed_as(self, layout: Layout) -> "Tensor":
        return Tensor(self._device, layout, self.shards)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return _is_numeric(value) and bool((self == value).numpy().any())

    def __getitem__(self, key: indexing.Index | tuple[indexing.Index, ...]) -> "Tensor":
        """Returns a view, by NumPy's rules for integers, slices, None and `...`."""
        return self.viewed_as(indexing.indexed(self.layout, key))

    def reshape(self, *shape: SupportsIndex | tuple[SupportsIndex, ...] | list[SupportsIndex]) -> "Tensor":
        """Returns a view if strides allow, and else a copy. A quantized Tensor keeps its last axis."""
        sizes = indexing.resolved(self.shape, shape[0] if len(shape) == 1 else shape)
        if self.layout.format.quantized:
            self.check_block_axis("reshape")
            if sizes[-1:] != self.shape[-1:]:
                raise ShapeError(
                    f"a {self.dtype} Tensor keeps its last axis, so {self.shape} cannot become {sizes}"
                )
        check_shape(self.layout.format, sizes)
        if layout := indexing.reshaped(self.layout, sizes):
            return self.viewed_as(layout)
        from cera_wgpu.ops.copies import packed

        return packed(self).reshape(sizes)

    def transpose(self, *axes: SupportsIndex | Sequence[SupportsIndex] | None) -> "Tensor":
        """Returns a view with the axes in this order, or reversed if none are given."""
        given: Any = axes[0] if len(axes) == 1 else axes or None
        if given is None:
            return self.T
        order = indexing.axes_of(given, self.ndim)
        if len(order) != self.ndim:
            raise ShapeError(f"transpose needs each axis of shape {self.shape} once, got {given}")
        return self.viewed_as(self.layout.permuted(order))

    @property
    def T(self) -> "Tensor":
        """A view with the axes reversed."""
        return self.viewed_as(self.layout.permuted(tuple(reversed(range(len(self.shape))))))

    @property
    def mT(self) -> "Tensor":
        """A view with the last two axes exchanged."""
        if len(self.shape) < 2:
            raise ShapeError(f".mT needs two axes or more, got shape {self.shape}")
        return self.viewed_as(self.layout.permuted((*range(len(self.shape) - 2), -1, -2)))

    def __matmul__(self, other: Operand) -> "Tensor":
        from cera_wgpu.ops.matmul import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: Operand) -> "Tensor":
        from cera_wgpu.ops.matmul import matmul

        return matmul(other, self)

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __lshift__, __rlshift__ = (_operator("bitwise_left_shift", reflected) for reflected in (False, True))
    __rshift__, __rrshift__ = (_operator("bitwise_right_shift", reflected) for reflected in (False, True))
    __rpow__ = _operator("power", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", reflected=True)
    __hash__ = object.__hash__

    sum, prod, mean, var, std, max, min = map(_method, ("sum", "prod", "mean", "var", "std", "max", "min"))
    any, all, argmax, argmin = map(_method, ("any", "all", "argmax", "argmin"))
    cumsum, cumprod, clip, round, repeat = map(_method, ("cumsum", "cumprod", "clip", "round", "repeat"))
    flatten, ravel, squeeze, swapaxes, copy = map(
        _method, ("flatten", "ravel", "squeeze", "swapaxes", "copy")
    )
    sort, argsort, nonzero, conj = map(_left_out, ("sort", "argsort", "nonzero", "conj"))

    def __eq__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return _apply("equal", self, other) if _is_numeric(other) else NotImplemented

    def __ne__(self, other: Any) -> "Tensor":  # type: ignore[override]
        return _apply("not_equal", self, other) if _is_numeric(other) else NotImplemented

    def __pow__(self, other: Operand) -> "Tensor":
        squares = isinstance(other, int | float) and other == 2
        return _apply("square", self) if squares else _apply("power", self, other)

    def __neg__(self) -> "Tensor":
        return _apply("negative", self)

    def __pos__(self) -> "Tensor":
        return _apply("positive", self)

    def __invert__(self) -> "Tensor":
        return _apply("bitwise_invert", self)

    def __abs__(self) -> "Tensor":
        return _apply("abs", self)

    def astype(self, dtype: str) -> "Tensor":
        """Returns the values as "f32", "f16", "bf16", "i32" or "bool", converted on the device."""
        from cera_wgpu.ops.elementwise import astype

        return astype(self, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the Tensor as GGML's bytes. It is unpickled on the default device."""
        data, *rest = self.stored_form()
        return _unpickle, (data.tobytes(), *rest)

    def __copy__(self) -> "Tensor":
        return self

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self


def _on_host(value: object) -> object:
    return value.numpy() if isinstance(value, Tensor) else value


def _unpickle(data: bytes, dtype: str, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    """Existing pickles call this function, so its name, module and arguments must not change."""
    stored = from_blocks(data, dtype, shape)
    return stored.viewed_as(stored.layout.permuted(order))


def resolve_device(device: Device | None) -> Device:
    if device is not None and not isinstance(device, Device):
        raise DeviceError(f"device must be a cera_wgpu.Device, got {device!r}")
    return device or default_device()


def streamed(
    read: transfer.Reader,
    format: Format,
    shape: tuple[int, ...],
    device: Device | None,
    on_host: bool = False,
    uploads: Uploads | None = None,
    pooled_bytes: int = 1 << 20,
) -> Tensor:
    """Uploads GGML's bytes piece by piece, so that the host never holds them all.

    As one of `uploads`, the Tensor must not be used until their block has ended. Below `pooled_bytes`, a
    plain Tensor borrows a buffer from the pool, and otherwise it gets one of its exact size.
    """
    device, size = resolve_device(device), format.nbytes(shape)
    layout = lay_out(format, shape, device.profile.binding_bytes)
    reusable = not format.quantized and size < pooled_bytes
    executor = device.executor
    shards = tuple(
        executor.allocate_on_host(size) if on_host else executor.allocate(size, reusable)
        for size in layout.shard_bytes()
    )
    with nullcontext(uploads) if uploads else Uploads() as pending:
        transfer.upload(executor, layout, read, shards, pending)
    return Tensor(device, layout, shards)


def array(a: Operand, dtype: str | None = None, *, device: Device | None = None) -> Tensor:
    """Returns the values of `a` as a Tensor on `device`.

    Without `dtype`, float16 stays "f16", other floats become "f32", integers "i32" and booleans "bool".
    """
    format = None if dtype is None else lookup(dtype)
    if isinstance(a, Tensor):
        device = a.device if device is None else device
        if format in (None, a.layout.format):
            if device is a.device:
                return a
            data, name, shape, axes = a.stored_form()
            return from_blocks(data, name, shape, device=device).transpose(axes)
    return _uploaded(a, format, device, finite=False)


def quantize(a: Operand, dtype: str, *, device: Device | None = None) -> Tensor:
    """Returns the floats of `a` as a Tensor in the format `dtype`, whose blocks run along the last axis."""
    format = lookup(dtype)
    if isinstance(a, Tensor):
        device = a.device if device is None else device
        if format.quantized and format is a.layout.format and a.layout.block_axis == -1:
            return array(a, device=device)
    return _uploaded(a, format, device, finite=True)


@host.memory()
def _uploaded(a: Operand, format: Format | None, device: Device | None, finite: bool) -> Tensor:
    device, values = resolve_device(device), host.numbers(a)
    format = format or host.natural_format(values)
    check_shape(format, values.shape)  # before a huge view is copied
    plain = host.converted(values, format if format in host.NUMPY_TYPES else F32)
    if finite and not format.quantized:  # `encode` looks at the others
        quantizers.check_finite(plain, format)
    data = (
        plain.reshape(-1).view(np.uint8) if format in host.NUMPY_TYPES else quantizers.encode(plain, format)
    )
    # Arrays are often inputs that come again. A new buffer for each would also cost all cached bind groups.
    return streamed(lambda start, stop: data[start:stop], format, values.shape, device, pooled_bytes=32 << 20)


def from_blocks(data: Any, dtype: str, shape: tuple[int, ...], *, device: Device | None = None) -> Tensor:
    """Returns a Tensor of GGML's bytes. `data` is any buffer, and `shape` counts elements."""
    format, shape = lookup(dtype), host.sizes(shape)
    if min(shape, default=0) < 0:
        raise ShapeError(f"a shape has no negative sizes, got {shape}")
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        raise FormatError(f"from_blocks needs bytes or another buffer, got a {type(data).__name__}") from None
    if "O" in view.format.split(":")[0]:
        raise FormatError("from_blocks needs bytes, got an array of objects")
    if view.nbytes != format.nbytes(shape):
        raise ShapeError(f"{format} of shape {shape} takes {format.nbytes(shape)} bytes, got {view.nbytes}")
    flat = np.frombuffer(view if view.c_contiguous and view.nbytes else view.tobytes(), np.uint8)
    if format is BOOL:
        flat = host.converted(flat.view(np.int32), BOOL).view(np.uint8)
    return streamed(lambda start, stop: flat[start:stop], format, shape, device)
