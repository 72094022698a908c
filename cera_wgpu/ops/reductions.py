"""Sums, means, maxima and minima, by NumPy's rules."""

from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.indexing import axes_of
from cera_wgpu.formats.table import BOOL, F32, I32
from cera_wgpu.ops import checks
from cera_wgpu.ops.arguments import check_on_host, operand_for
from cera_wgpu.ops.assertions import require
from cera_wgpu.ops.launch import device_of, launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.reductions import reduced
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor, array

Axes: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | None


def sum(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: str | None = None) -> Tensor:
    """Returns the sum along one axis, several or all.

    That of i32 or bool is i32. For i32 the call waits for the device, and raises if a sum does not fit.
    """
    values = checks.dense("sum", x)
    if dtype is not None:
        return sum(array(values).astype(dtype), axis, keepdims).astype(dtype)
    kind = checks.kind_of(values)

    def can_round(integers: NDArray[Any]) -> bool:
        sizes = np.abs(integers, dtype=np.float64).sum(chosen_axes(axis, integers.ndim))
        return bool((sizes > host.F32_INTEGERS).any())

    def refuse_rounding(integers: NDArray[Any]) -> None:
        if can_round(integers):
            raise FormatError("f32 could round this sum of integers; pass cw.array(integers), or floats")

    if kind == "host integer" and isinstance(values, Tensor):
        check_on_host(values, refuse_rounding)
    elif kind == "host integer" and can_round(np.asarray(values)):
        kind = "i32"
    format = checks.common_format(kind)
    operand = operand_for(format, values, device_of([x]))
    total = reduce("sum", operand, axis, keepdims, "f32" if format is F32 else "i32")
    if format is I32:
        # A sum that wrapped around is a multiple of 2^32 away from the true one, which f32 comes close to.
        estimate = reduce("sum", operand, axis, keepdims, "f32")
        require(abs(estimate - total) < 2.0**31, "a sum does not fit i32; convert with astype('f32') first")
    return total


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Returns the mean along one axis, several or all. The mean of nothing is NaN."""
    return reduce("mean", checks.dense("mean", x), axis, keepdims, "f32")


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Returns the largest value along one axis, several or all, or NaN if there is a NaN among them."""
    return _extreme("max", x, axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Returns the smallest value along one axis, several or all, or NaN if there is a NaN among them."""
    return _extreme("min", x, axis, keepdims)


def _extreme(name: str, x: Operand, axis: Axes, keepdims: bool) -> Tensor:
    values = checks.dense(name, x)
    format = checks.common_format(checks.kind_of(values))
    operand = operand_for(format, values, device_of([x]))
    result = reduce(name, operand, axis, keepdims, "f32" if format is F32 else "i32")
    return result.viewed_as(result.layout._replace(format=BOOL)) if format is BOOL else result


def chosen_axes(axis: Axes, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else axes_of(axis, rank)


def reduce(name: str, values: Tensor | NDArray[Any], axis: Axes, keepdims: bool, type: str) -> Tensor:
    result: Tensor = launch(_plan, (values,), name, chosen_axes(axis, values.ndim), bool(keepdims), type)
    return result


def _plan(plan: Builder, x: View, name: str, axes: tuple[int, ...], keepdims: bool, type: str) -> View:
    if name in ("max", "min") and not all(x.shape[axis] for axis in axes):
        raise ShapeError(f"{name} has no value along an empty axis, got shape {x.shape} and axes {axes}")
    out = reduced(plan, name, x, axes, type)
    return out.reshaped(*(1 if i in axes else size for i, size in enumerate(x.shape))) if keepdims else out
