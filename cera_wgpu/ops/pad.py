"""Padding, by NumPy's rules."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.storage import check_shape
from cera_wgpu.formats.table import F32
from cera_wgpu.ops import checks, fusion
from cera_wgpu.ops.creation import arange
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.manipulation import tensor_of
from cera_wgpu.ops.mathematics import clip
from cera_wgpu.ops.take import take
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import filled, map_into
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(
    x: Operand, pad_width: ArrayLike, mode: str = "constant", *, constant_values: ArrayLike = 0
) -> Tensor:
    """Returns x with more elements before and after each axis.

    `pad_width` and `constant_values` are one number, one (before, after), or such a pair for each axis.
    """
    if mode not in MODES:
        raise FormatError(f"unknown mode {mode!r}; the modes are {', '.join(MODES)}")
    x = tensor_of(checks.dense("pad", x))
    widths = tuple(map(checks.shape, _pairs("pad_width", host.numbers(pad_width), x)))
    format = x.layout.format
    check_shape(format, tuple(size + sum(pair) for size, pair in zip(x.shape, widths)))
    if mode == "constant":
        values = host.converted(host.numbers(constant_values), format if format in host.NUMPY_TYPES else F32)
        # As bits, because in a plan's key 0.0 would equal -0.0, and NaN nothing.
        bits = np.asarray(_pairs("constant_values", values, x), np.float64).tobytes()
        result: Tensor = launch(_plan, (x,), widths, bits)
        return result
    for axis, (size, (before, after)) in enumerate(zip(x.shape, widths)):
        if before or after:
            if not size:
                raise ShapeError(f"only mode='constant' pads an empty axis, got shape {x.shape}")
            x = take(x, _sources(x, size, before, after, mode), axis=axis)
    return x.astype(format.name)


def _pairs(name: str, values: NDArray[Any], x: Tensor) -> Any:
    try:
        return np.broadcast_to(values, (max(x.ndim, 1), 2))[: x.ndim].tolist()
    except ValueError:
        raise ShapeError(
            f"{name} is one number, one (before, after), or such a pair for each axis of {x.shape}; "
            f"got {values.tolist()}"
        ) from None


@fusion.fused
def _sources(x: Tensor, size: int, before: int, after: int, mode: str) -> Tensor:
    """The index that each element of a padded axis is taken from."""
    places = arange(-before, size + after, device=x.device)
    if mode == "edge" or size == 1:
        return clip(places, 0, size - 1)
    if mode == "wrap":
        return places % size
    period = 2 * size if mode == "symmetric" else 2 * size - 2
    return clip(places % period, max=(-int(mode == "symmetric") - places) % period)


def _plan(plan: Builder, x: View, widths: tuple[tuple[int, int], ...], bits: bytes) -> View:
    inner = out = plan.tensor(x.format, tuple(size + sum(pair) for size, pair in zip(x.shape, widths)))
    values = np.frombuffer(bits).reshape(-1, 2)
    for axis in reversed(range(len(widths))):  # a later axis has the corners
        start, stop = widths[axis][0], widths[axis][0] + x.shape[axis]
        filled(plan, inner.slice(axis, 0, start), values[axis, 0])
        filled(plan, inner.slice(axis, stop, inner.shape[axis]), values[axis, 1])
        inner = inner.slice(axis, start, stop)
    map_into(plan, "copy", inner, x)
    return out
