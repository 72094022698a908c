"""The array API standard's ways to make a Tensor. The device fills it, so nothing is uploaded."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.storage import lay_out
from cera_wgpu.formats.table import F32, I32, Format, lookup
from cera_wgpu.kernels.functions import version
from cera_wgpu.ops import checks, fusion
from cera_wgpu.ops.elementwise import apply, where
from cera_wgpu.ops.launch import device_of, launch
from cera_wgpu.ops.manipulation import broadcast_arrays, tensor_of
from cera_wgpu.planning.elementwise import counted
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Operand, Tensor, array, resolve_device

Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def asarray(
    obj: Operand, /, dtype: str | None = None, *, device: Device | None = None, copy: bool | None = None
) -> Tensor:
    """Returns `obj` as a Tensor. A Tensor never changes, so it is copied only to convert or move it."""
    if isinstance(obj, Tensor) and dtype is not None and not lookup(dtype).quantized:
        result = array(obj.astype(dtype), device=device)
    else:
        result = array(obj, dtype, device=device)
    if copy is False and result is not obj:
        raise FormatError("copy=False needs a Tensor that already has this dtype and device")
    return result


def astype(x: Operand, dtype: str, /, *, copy: bool = True, device: Device | None = None) -> Tensor:
    """Returns x converted on the device, as `Tensor.astype` does."""
    return array(tensor_of(x, device).astype(dtype), device=device)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """Returns a copy of an array in the host's memory that supports DLPack."""
    if not hasattr(x, "__dlpack__"):
        raise FormatError(f"from_dlpack needs an array that supports DLPack, got a {type(x).__name__}")
    return asarray(x if hasattr(x, "__array__") else np.from_dlpack(x), device=device, copy=copy)


def _plain(dtype: str | None, default: Format) -> Format:
    format = default if dtype is None else lookup(dtype)
    if format.quantized:
        raise FormatError(f"dtype must be f32, f16, bf16, i32 or bool, got {dtype!r}; quantize makes others")
    return format


@fusion.fused
def full(
    shape: Shape, fill_value: float, dtype: str | None = None, *, device: Device | None = None
) -> Tensor:
    """Returns a Tensor with one value throughout. Without `dtype`, the value's type gives it."""
    value, device = checks.number("fill_value", fill_value), resolve_device(device)
    format = _plain(dtype, host.natural_format(value))
    computed = format if format.integral else F32
    layout = lay_out(computed, checks.shape(shape), device.profile.binding_bytes)
    number = host.converted(value, format if format in host.NUMPY_TYPES else F32).item()
    return fusion.call(device, layout, version("positive", computed.name), [number]).astype(format.name)


def zeros(shape: Shape, dtype: str | None = None, *, device: Device | None = None) -> Tensor:
    """Returns a Tensor of zeros, in f32 by default."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: Shape, dtype: str | None = None, *, device: Device | None = None) -> Tensor:
    """Returns a Tensor of ones, in f32 by default."""
    return full(shape, 1.0, dtype, device=device)


def full_like(
    x: Operand, /, fill_value: float, dtype: str | None = None, *, device: Device | None = None
) -> Tensor:
    """Returns one value in the shape, dtype and device of x. A quantized x gives f32."""
    values = x if isinstance(x, Tensor) else host.numbers(x)
    format = values.layout.format if isinstance(values, Tensor) else host.natural_format(values)
    dtype = (F32 if format.quantized else format).name if dtype is None else dtype
    return full(values.shape, fill_value, dtype, device=device or device_of([x]))


def zeros_like(x: Operand, /, dtype: str | None = None, *, device: Device | None = None) -> Tensor:
    """Returns zeros in the shape, dtype and device of x."""
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Operand, /, dtype: str | None = None, *, device: Device | None = None) -> Tensor:
    """Returns ones in the shape, dtype and device of x."""
    return full_like(x, 1, dtype, device=device)


empty, empty_like = zeros, zeros_like  # nothing could fill an empty Tensor later


def _counted(count: int, device: Device | None) -> Tensor:
    result: Tensor = launch(counted, (), count, device=resolve_device(device))
    return result


def _wrapped(integer: int) -> int:
    """Its low 32 bits, as an i32."""
    return (integer + 2**31) % 2**32 - 2**31


def _ramp(start: Fraction, step: Fraction, count: int, format: Format, device: Device | None) -> Tensor:
    """Returns start + i * step. Fractions are counted in 64-bit integers, so that they round only once."""
    ends = start, start + max(count - 1, 0) * step
    if format is I32 and count:
        host.converted(host.numbers([math.floor(end) for end in ends]), I32)  # refuses what does not fit
    if format.integral and start.denominator == step.denominator == 1:
        values = _counted(count, device)
        if start or step != 1:
            values = values * _wrapped(int(step)) + _wrapped(int(start))
        return values.astype(format.name)
    scale = math.frexp(max(map(abs, ends)))[1] - 62
    first, stride = (round(value / Fraction(2) ** scale) for value in (start, step))
    words = map(_wrapped, (first, first >> 32, stride, stride >> 32))
    if format is not I32:
        return apply("ramp", _counted(count, device), *words, scale).astype(format.name)
    if max(map(abs, ends)) > host.F32_INTEGERS:
        raise FormatError(f"f32 would round steps of {float(step)} up to {float(ends[1])}; use whole steps")
    return apply("floor", apply("ramp", _counted(count, device), *words, scale)).astype("i32")


def _finite(**numbers: float) -> list[Any]:
    values = [checks.number(name, number).item() for name, number in numbers.items()]
    for name, value in zip(numbers, values):
        if not abs(value) <= float(np.finfo(np.float32).max):
            raise FormatError(f"{name} must be finite in f32, got {value}")
    return values


@fusion.fused
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: str | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Returns the values from `start` up to but without `stop`. They are i32 if all three are integers."""
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = numbers = _finite(start=start, stop=stop, step=step)
    if not step:
        raise ShapeError("the step of arange cannot be 0")
    whole = all(isinstance(number, int) for number in numbers)
    count = -((start - stop) // step) if whole else min((stop - start) / step, 2**63)
    format = _plain(dtype, I32 if whole else F32)
    return _ramp(Fraction(start), Fraction(step), math.ceil(max(count, 0)), format, device)


@fusion.fused
def linspace(
    start: float,
    stop: float,
    /,
    num: int,
    *,
    dtype: str | None = None,
    device: Device | None = None,
    endpoint: bool = True,
) -> Tensor:
    """Returns `num` evenly spaced values from `start` to `stop`, in f32 by default."""
    first, last = map(Fraction, _finite(start=start, stop=stop))
    (count,) = checks.shape([num])
    return _ramp(first, (last - first) / max(count - bool(endpoint), 1), count, _plain(dtype, F32), device)


def _above_diagonal(rows: int, columns: int, k: int, device: Device | None) -> Tensor:
    """How far each element of a matrix lies above its k-th diagonal."""
    (k,) = host.sizes([k])
    return _counted(columns, device) - min(max(k, -rows), columns) - _counted(rows, device)[:, None]


@fusion.fused
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: str | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Returns a matrix with ones on its k-th diagonal, in f32 by default."""
    rows, columns = checks.shape([n_rows, n_rows if n_cols is None else n_cols])
    return (_above_diagonal(rows, columns, k, device) == 0).astype(_plain(dtype, F32).name)


@fusion.fused
def _triangle(name: str, x: Operand, k: int) -> Tensor:
    x = tensor_of(checks.dense(name, x))
    if x.ndim < 2:
        raise ShapeError(f"{name} needs two axes or more, got shape {x.shape}")
    height = _above_diagonal(x.shape[-2], x.shape[-1], k, x.device)
    return where(height <= 0 if name == "tril" else height >= 0, x, False).astype(x.dtype)


def tril(x: Operand, /, k: int = 0) -> Tensor:
    """Returns matrices with zeros above their k-th diagonal."""
    return _triangle("tril", x, k)


def triu(x: Operand, /, k: int = 0) -> Tensor:
    """Returns matrices with zeros below their k-th diagonal."""
    return _triangle("triu", x, k)


def meshgrid(*arrays: Operand, indexing: str = "xy") -> list[Tensor]:
    """Returns each vector repeated along the axes of the others. "xy" exchanges the first two axes."""
    if indexing not in ("xy", "ij"):
        raise FormatError(f"unknown indexing {indexing!r}; it is 'xy' or 'ij'")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    vectors = [tensor_of(vector, device_of(arrays)) for vector in arrays]
    return broadcast_arrays(
        *(v.reshape(v.size, *[1] * (len(axes) - 1 - axis)) for v, axis in zip(vectors, axes))
    )
