"""Convolution along one axis, as that of images of one row."""

from collections.abc import Sequence
from typing import Any

from cera_wgpu.errors import ShapeError
from cera_wgpu.formats import host
from cera_wgpu.ops.conv2d import conv2d
from cera_wgpu.tensor import Operand, Tensor


def conv1d(
    x: Operand,
    weight: Operand,
    bias: "Operand | None" = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str | None = None,
    residual: "Operand | None" = None,
    kernel_size: int | Sequence[int] | None = None,
) -> Tensor:
    """Returns what `conv2d` does, for x in NCL or CL order and a weight of shape (O, C / groups, K)."""
    signal, filters = _values(x), _values(weight)
    if signal.ndim not in (2, 3) or filters.ndim not in ((3,) if kernel_size is None else (2, 3)):
        raise ShapeError(
            "conv1d needs x in NCL or CL, and a weight in OIK or a matrix with kernel_size; "
            f"got {signal.shape} and {filters.shape}"
        )
    return conv2d(
        _as_row(signal),
        _as_row(filters) if filters.ndim == 3 else filters,
        bias,
        stride=(1, _one("stride", stride, 1)),
        padding=padding if padding in ("same", "valid") else (0, _one("padding", padding, 0)),
        dilation=(1, _one("dilation", dilation, 1)),
        groups=groups,
        activation=activation,
        residual=None if residual is None else _as_row(_values(residual)),
        kernel_size=None if kernel_size is None else (1, _one("kernel_size", kernel_size, 1)),
    )[..., 0, :]


def _values(operand: Operand) -> Any:
    return operand if isinstance(operand, Tensor) else host.numbers(operand)


def _as_row(values: Any) -> Any:
    return values[..., None, :] if values.ndim else values


def _one(name: str, value: Any, least: int) -> int:
    try:
        (size,) = host.sizes(value)
    except ValueError:
        size = -1
    if size < least:
        raise ShapeError(f"{name} must be one integer of {least} or more, got {value!r}")
    return size
