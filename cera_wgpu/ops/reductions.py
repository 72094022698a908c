"""Sums, means, maxima and minima, by NumPy's rules."""

from collections.abc import Sequence
from typing import SupportsIndex, TypeAlias

from cera_wgpu.errors import ShapeError
from cera_wgpu.formats.indexing import axes_of
from cera_wgpu.formats.table import I32
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.reductions import REDUCTIONS, reduced
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor

Axes: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Returns the sum along one axis, several or all. That of an i32 Tensor is i32, and wraps around."""
    return _reduce("sum", x, axis, keepdims)


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Returns the mean along one axis, several or all. The mean of nothing is NaN."""
    return _reduce("mean", x, axis, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Returns the largest value along one axis, several or all, or NaN if there is a NaN among them."""
    return _reduce("max", x, axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Returns the smallest value along one axis, several or all, or NaN if there is a NaN among them."""
    return _reduce("min", x, axis, keepdims)


def _reduce(name: str, x: Operand, axis: Axes, keepdims: bool) -> Tensor:
    values = checks.dense(name, x)
    axes = tuple(range(values.ndim)) if axis is None else axes_of(axis, values.ndim)
    result: Tensor = launch(_plan, (values,), name, axes, bool(keepdims))
    return result


def _plan(plan: Builder, x: View, name: str, axes: tuple[int, ...], keepdims: bool) -> View:
    if name in ("max", "min") and not all(x.shape[axis] for axis in axes):
        raise ShapeError(f"{name} has no value along an empty axis, got shape {x.shape} and axes {axes}")
    integers = x.format is I32 and not x.layout.from_host and "i32" in REDUCTIONS[name].neutral
    out = reduced(plan, name, x, axes, "i32" if integers else "f32")
    return out.reshaped(*(1 if i in axes else size for i, size in enumerate(x.shape))) if keepdims else out
