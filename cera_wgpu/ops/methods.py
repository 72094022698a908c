"""The methods that a Tensor has in common with an ndarray, with NumPy's names and arguments."""

from typing import SupportsIndex

from cera_wgpu.errors import FormatError
from cera_wgpu.formats import host
from cera_wgpu.formats.indexing import axis_of
from cera_wgpu.ops import fusion, mathematics, statistics
from cera_wgpu.ops.copies import packed
from cera_wgpu.ops.manipulation import repeat, squeeze
from cera_wgpu.ops.mathematics import clip
from cera_wgpu.ops.reductions import Axes, max, mean, min, sum
from cera_wgpu.ops.statistics import all, any, argmax, argmin, prod
from cera_wgpu.tensor import Tensor

__all__ = ["all", "any", "argmax", "argmin", "clip", "max", "mean", "min", "prod", "repeat", "squeeze", "sum"]

copy = packed


def flatten(x: Tensor) -> Tensor:
    return x.reshape(-1)


ravel = flatten


def swapaxes(x: Tensor, axis1: SupportsIndex, axis2: SupportsIndex) -> Tensor:
    a, b = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return x.transpose([{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def var(
    x: Tensor, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0, correction: float = 0
) -> Tensor:
    return statistics.var(x, axis, keepdims, correction=ddof or correction)


def std(
    x: Tensor, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0, correction: float = 0
) -> Tensor:
    return statistics.std(x, axis, keepdims, correction=ddof or correction)


def cumsum(x: Tensor, axis: SupportsIndex | None = None, dtype: str | None = None) -> Tensor:
    return statistics.cumulative_sum(flatten(x) if axis is None else x, axis, dtype=dtype)


def cumprod(x: Tensor, axis: SupportsIndex | None = None, dtype: str | None = None) -> Tensor:
    return statistics.cumulative_prod(flatten(x) if axis is None else x, axis, dtype=dtype)


@fusion.fused
def round(x: Tensor, decimals: int = 0) -> Tensor:
    (places,) = host.sizes([decimals])
    if not places or (places > 0 and x.layout.format.integral):
        return mathematics.round(x)
    if x.layout.format.integral or abs(places) > 37:
        raise FormatError(f"cannot round {x.dtype} to {places} decimals")
    return mathematics.round(x * 10.0**places) / 10.0**places
