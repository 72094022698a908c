"""Checks that several operations share."""

from functools import lru_cache
from typing import Any, Literal

from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.storage import Layout
from cera_wgpu.formats.table import BOOL, F32, I32, Format
from cera_wgpu.kernels.operands import ACTIVATIONS
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor

Kind = Literal["bool", "i32", "f32", "host integer"]
"""The type that an operand is computed in. A host integer is f32, unless it meets an i32 or a bool."""


def is_fast(precision: str) -> bool:
    if precision not in ("exact", "fast"):
        raise FormatError(f"unknown precision {precision!r}; it is 'exact' or 'fast'")
    return precision == "fast"


def known_activation(activation: str | None) -> str | None:
    if activation is not None and activation not in ACTIVATIONS:
        raise FormatError(f"unknown activation {activation!r}; the activations are {', '.join(ACTIVATIONS)}")
    return activation


def weights(**views: View | None) -> None:
    """Refuses an i32 Tensor as an operand of a matmul, which would round it."""
    for name, view in views.items():
        if view is None:
            raise FormatError(f"{name} must be an array or a Tensor, got None")
        if view.format is I32 and not view.layout.from_host:
            raise FormatError(f"{name} is an i32 Tensor; convert it with astype('f32') to compute with it")


def floats(**views: View | None) -> None:
    weights(**views)
    for name, view in views.items():
        if view and view.format.quantized:
            raise FormatError(f"{name} must be f32, f16 or bf16, got {view.format}")


def blocks_along(view: View, axis: int, name: str, advice: str) -> None:
    """A quantized Tensor can be summed or read only along the axis of its blocks."""
    if view.format.quantized and (view.layout.block_axis - axis) % len(view.shape):
        raise FormatError(
            f"the blocks of {name} ({view.format}, shape {view.shape}) run along another axis; {advice}"
        )


def dense(operation: str, operand: Operand) -> Tensor | NDArray[Any]:
    """Returns the operand as an array or a Tensor, and refuses a quantized one."""
    if not isinstance(operand, Tensor):
        return host.numbers(operand)
    kind_of_layout(operation, operand.layout)
    return operand


def kind_of(values: Tensor | NDArray[Any]) -> Kind:
    if isinstance(values, Tensor):
        return kind_of_layout("this operation", values.layout)
    if values.dtype.kind in "bf":
        return "bool" if values.dtype.kind == "b" else "f32"
    return "host integer" if host.inexact_integer(values) is None else "i32"


def kind_of_layout(operation: str, layout: Layout) -> Kind:
    if layout.format.quantized:
        raise FormatError(
            f"{operation} takes f32, f16, bf16, i32 or bool, got {layout.format}; "
            "convert it with astype('f32')"
        )
    if layout.format is I32:
        return "host integer" if layout.from_host else "i32"
    return "bool" if layout.format is BOOL else "f32"


def common_format(*kinds: Kind) -> Format:
    """Returns the format of a result that holds elements of operands of these kinds."""
    if set(kinds) == {"bool"}:
        return BOOL
    return F32 if "f32" in kinds or set(kinds) == {"host integer"} else I32


def number(name: str, value: Any) -> NDArray[Any]:
    """Returns one number as an array of shape ()."""
    if (values := host.numbers(value)).shape:
        raise ShapeError(f"{name} must be one number, got shape {values.shape}")
    return values


def shape(value: Any) -> tuple[int, ...]:
    """Returns one size or several as a tuple."""
    if min(sizes := host.sizes(value), default=0) < 0:
        raise ShapeError(f"a size or a count cannot be negative, got {value}")
    return sizes


def pair(name: str, value: Any, least: int) -> tuple[int, int]:
    try:
        sizes = host.sizes(value)
    except ShapeError:
        sizes = ()
    if len(sizes) not in (1, 2) or min(sizes) < least:
        raise ShapeError(f"{name} must be one or two integers of {least} or more, got {value!r}")
    return sizes[0], sizes[-1]


@lru_cache(1024)
def broadcast(what: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape that these broadcast to. NumPy's own function stops at 32 axes."""
    rank = max(map(len, shapes))
    sizes = [set(column) - {1} for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))]
    if any(len(column) > 1 for column in sizes):
        raise ShapeError(f"{what} do not broadcast: {' and '.join(map(str, shapes))}")
    return tuple(max(column, default=1) for column in sizes)


def addend(name: str, view: View | None, shape: tuple[int, ...]) -> View | None:
    """A bias or a residual, broadcast to the result."""
    if view is None:
        return None
    floats(**{name: view})
    if len(view.shape) > len(shape) or any(a not in (1, b) for a, b in zip(view.shape[::-1], shape[::-1])):
        raise ShapeError(f"{name} of shape {view.shape} does not broadcast to the result's {shape}")
    return view.broadcast(shape)
