"""Pooling, by PyTorch's rules."""

from cera_wgpu.errors import ShapeError
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.views import View
from cera_wgpu.planning.windows import Geometry, Pair, pooled
from cera_wgpu.tensor import Operand, Tensor


def max_pool2d(
    x: Operand, kernel_size: int | Pair, stride: int | Pair | None = None, padding: int | Pair = 0
) -> Tensor:
    """Returns the largest value of each window of images in NCHW or CHW. By default, windows abut."""
    return _pool("max", x, kernel_size, stride, padding)


def avg_pool2d(
    x: Operand, kernel_size: int | Pair, stride: int | Pair | None = None, padding: int | Pair = 0
) -> Tensor:
    """Returns the mean of each window of images in NCHW or CHW, in which padding counts as zeros."""
    return _pool("mean", x, kernel_size, stride, padding)


def _pool(name: str, x: Operand, size: int | Pair, stride: int | Pair | None, padding: int | Pair) -> Tensor:
    window = checks.pair("kernel_size", size, 1)
    steps = window if stride is None else checks.pair("stride", stride, 1)
    geometry = Geometry(window, steps, checks.pair("padding", padding, 0))
    result: Tensor = launch(_plan, (checks.dense("pooling", x),), name, geometry)
    return result


def _plan(plan: Builder, x: View, name: str, geometry: Geometry) -> View:
    window, padding = geometry.window, geometry.padding
    if len(x.shape) not in (3, 4) or 0 in x.shape[-2:]:
        raise ShapeError(f"pooling needs images in NCHW or CHW that have pixels, got shape {x.shape}")
    if any(2 * pad > size for pad, size in zip(padding, window)):
        raise ShapeError(f"padding can be at most half the window, got {padding} and {window}")
    if min(geometry.outputs(0, x.shape[-2]), geometry.outputs(1, x.shape[-1])) < 1:
        raise ShapeError(f"a window of {window} exceeds x of shape {x.shape} with padding {padding}")
    return pooled(plan, name, x, geometry)
