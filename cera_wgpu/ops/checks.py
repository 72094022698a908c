"""Checks that several operations share."""

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats.table import I32
from cera_wgpu.kernels.operands import ACTIVATIONS
from cera_wgpu.planning.views import View


def is_fast(precision: str) -> bool:
    if precision not in ("exact", "fast"):
        raise FormatError(f"unknown precision {precision!r}; it is 'exact' or 'fast'")
    return precision == "fast"


def known_activation(activation: str | None) -> str | None:
    if activation is not None and activation not in ACTIVATIONS:
        raise FormatError(f"unknown activation {activation!r}; the activations are {', '.join(ACTIVATIONS)}")
    return activation


def weights(**views: View | None) -> None:
    """Floats, or blocks."""
    for name, view in views.items():
        if view is None:
            raise FormatError(f"{name} must be an array or a Tensor, got None")
        if view.format is I32 and not view.layout.from_host:
            raise FormatError(f"{name} is an i32 Tensor; upload it with dtype='f32' to compute with it")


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


def broadcast(what: str, *shapes: tuple[int, ...]) -> tuple[int, ...]:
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
