"""The array API standard's other reductions, and its running sums and products."""

from typing import SupportsIndex

from cera_wgpu.errors import ShapeError
from cera_wgpu.formats.indexing import axis_of
from cera_wgpu.ops import checks, fusion, reductions
from cera_wgpu.ops.assertions import require
from cera_wgpu.ops.copies import concat
from cera_wgpu.ops.launch import device_of, launch
from cera_wgpu.ops.manipulation import along, broadcast_to, tensor_of
from cera_wgpu.ops.reductions import Axes
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.reductions import folded
from cera_wgpu.planning.scans import scanned
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor


def _fold(name: str, x: Operand, axis: Axes, keepdims: bool, correction: float = 0.0) -> Tensor:
    values = checks.dense(name, x)
    if checks.kind_of(values) == "i32" and name not in ("var", "std"):
        values = tensor_of(values)  # which f32 would round
    axes = reductions.chosen_axes(axis, values.ndim)
    result: Tensor = launch(_plan_fold, (values,), name, axes, bool(keepdims), correction)
    return result


def _plan_fold(
    plan: Builder, x: View, name: str, axes: tuple[int, ...], keepdims: bool, correction: float
) -> View:
    out = folded(plan, name, x, axes, correction)
    return out.reshaped(*(1 if i in axes else size for i, size in enumerate(x.shape))) if keepdims else out


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Returns whether any element is true or not zero, along one axis, several or all."""
    return _fold("any", x, axis, keepdims)


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Returns whether every element is true or not zero, along one axis, several or all."""
    return _fold("all", x, axis, keepdims)


def count_nonzero(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Returns how many elements are true or not zero, along one axis, several or all."""
    return _fold("count_nonzero", x, axis, keepdims)


def var(x: Operand, axis: Axes = None, keepdims: bool = False, *, correction: float = 0.0) -> Tensor:
    """Returns the sum of the squared deviations from the mean, over their count less `correction`."""
    return _fold("var", x, axis, keepdims, float(checks.number("correction", correction)))


def std(x: Operand, axis: Axes = None, keepdims: bool = False, *, correction: float = 0.0) -> Tensor:
    """Returns the standard deviation, which is the square root of `var`."""
    return _fold("std", x, axis, keepdims, float(checks.number("correction", correction)))


def argmax(x: Operand, axis: SupportsIndex | None = None, keepdims: bool = False) -> Tensor:
    """Returns the first place of the largest value along an axis, or in x as one vector. A NaN wins."""
    return _place("argmax", x, axis, keepdims)


def argmin(x: Operand, axis: SupportsIndex | None = None, keepdims: bool = False) -> Tensor:
    """Returns the first place of the smallest value along an axis, or in x as one vector. A NaN wins."""
    return _place("argmin", x, axis, keepdims)


def _place(name: str, x: Operand, axis: SupportsIndex | None, keepdims: bool) -> Tensor:
    values = checks.dense(name, x)
    if axis is None:
        return _place(name, values.reshape(-1), 0, False).reshape((1,) * values.ndim * bool(keepdims))
    if not values.shape[place := axis_of(axis, values.ndim)]:
        raise ShapeError(f"{name} has no value along an empty axis, got shape {values.shape} and axis {axis}")
    return _fold(name, values, place, keepdims)


def _accumulated(name: str, x: Operand, dtype: str | None) -> Tensor:
    """The operand of a product or a running total. Integers stay integers, so that none is rounded."""
    x = tensor_of(checks.dense(name, x))
    return x if dtype is None else x.astype(dtype)


@fusion.fused
def _fits(total: Tensor, estimate: Tensor) -> Tensor:
    """A total that wrapped around is far from its estimate in f32. That is NaN only if a factor is 0."""
    return ~(abs(estimate - total) >= 2.0**31)


def prod(x: Operand, axis: Axes = None, keepdims: bool = False, *, dtype: str | None = None) -> Tensor:
    """Returns the product along one axis, several or all.

    That of integers or bool is i32. For integers the call waits for the device, and raises on overflow.
    """
    x = _accumulated("prod", x, dtype)
    total = reductions.reduce("prod", x, axis, keepdims, "i32" if x.layout.format.integral else "f32")
    if x.dtype == "i32":
        fits = _fits(total, reductions.reduce("prod", x, axis, keepdims, "f32"))
        require(all(fits), "a product does not fit i32; pass dtype='f32'")
    return total if dtype is None else total.astype(dtype)


def cumulative_sum(
    x: Operand, axis: SupportsIndex | None = None, *, dtype: str | None = None, include_initial: bool = False
) -> Tensor:
    """Returns the running sum along an axis, which a vector need not name. Integers are as in `prod`."""
    return _running("sum", x, axis, dtype, include_initial)


def cumulative_prod(
    x: Operand, axis: SupportsIndex | None = None, *, dtype: str | None = None, include_initial: bool = False
) -> Tensor:
    """Returns the running product along an axis, which a vector need not name. Integers are as in `prod`."""
    return _running("prod", x, axis, dtype, include_initial)


def _running(name: str, x: Operand, axis: SupportsIndex | None, dtype: str | None, initial: bool) -> Tensor:
    x = _accumulated(f"cumulative_{name}", x, dtype)
    if axis is None and x.ndim > 1:
        raise ShapeError(f"cumulative_{name} needs an axis for shape {x.shape}")
    x = x if x.ndim else x[None]
    options = name, axis_of(0 if axis is None else axis, x.ndim), bool(initial)
    total: Tensor = launch(_plan_scan, (x,), *options, "i32" if x.layout.format.integral else "f32")
    if x.dtype == "i32":
        fits = _fits(total, launch(_plan_scan, (x,), *options, "f32"))
        require(all(fits), f"a cumulative_{name} does not fit i32; pass dtype='f32'")
    return total if dtype is None else total.astype(dtype)


def _plan_scan(plan: Builder, x: View, name: str, axis: int, initial: bool, type: str) -> View:
    return scanned(plan, name, x, axis, type, initial)


def diff(
    x: Operand,
    /,
    n: int = 1,
    axis: SupportsIndex = -1,
    prepend: "Operand | None" = None,
    append: "Operand | None" = None,
) -> Tensor:
    """Returns the differences of neighbours along an axis, taken n times. Those of bool are bool."""
    device = device_of([x, prepend, append])
    x = tensor_of(checks.dense("diff", x), device)
    place, (n,) = axis_of(axis, x.ndim), checks.shape([n])
    if n and (prepend is not None or append is not None):
        parts = [tensor_of(part, device) for part in (prepend, x, append) if part is not None]
        edge = (*x.shape[:place], 1, *x.shape[place + 1 :])
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], place)
    for _ in range(min(n, x.shape[place])):
        later, earlier = along(x, place, slice(1, None)), along(x, place, slice(-1))
        x = later != earlier if x.dtype == "bool" else later - earlier
    return x
