"""Convolution, by PyTorch's rules."""

from numbers import Integral
from typing import Any

from cera_wgpu.errors import LimitError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.storage import LARGEST
from cera_wgpu.formats.table import F32
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.convolution import Geometry, Pair, convolve
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor


def conv2d(
    x: Operand,
    weight: Operand,
    bias: "Operand | None" = None,
    *,
    stride: int | Pair = 1,
    padding: int | Pair | str = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    activation: str | None = None,
) -> Tensor:
    """Filters (O, C / groups, H, W) over images in NCHW or CHW order. Padding may be "same" or "valid"."""
    named = padding if isinstance(padding, str) else None
    pads = "same" if named == "same" else _pair("padding", 0 if named == "valid" else padding, 0)
    if not isinstance(groups, (int, Integral)) or groups < 1:
        raise ShapeError(f"groups must be an integer of 1 or more, got {groups!r}")
    options = _pair("stride", stride, 1), pads, _pair("dilation", dilation, 1), int(groups)
    result: Tensor = launch(_plan, (x, weight, bias), *options, checks.known_activation(activation))
    return result


def _pair(name: str, value: Any, least: int) -> Pair:
    try:
        sizes = host.sizes(value)
    except ShapeError:
        sizes = ()
    if len(sizes) not in (1, 2) or min(sizes) < least:
        raise ShapeError(f"{name} must be one or two integers of {least} or more, got {value!r}")
    return sizes[0], sizes[-1]


def _plan(
    plan: Builder,
    x: View,
    weight: View,
    bias: View | None,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
    activation: str | None,
) -> View:
    checks.floats(x=x, weight=weight)
    if len(x.shape) not in (3, 4) or len(weight.shape) != 4 or 0 in weight.shape[2:]:
        raise ShapeError(
            f"conv2d needs x in NCHW or CHW and a weight in OIHW, got {x.shape} and {weight.shape}"
        )
    outputs, inputs, height, width = weight.shape
    if x.shape[-3] != inputs * groups or outputs % groups:
        raise ShapeError(
            f"a weight of shape {weight.shape} in {groups} groups does not fit x of shape {x.shape}"
        )
    if bias:
        checks.floats(bias=bias)
        if bias.shape != (outputs,):
            raise ShapeError(f"bias must have shape {(outputs,)}, got {bias.shape}")
    if isinstance(padding, str):
        if stride != (1, 1):
            raise ShapeError(f"padding='same' needs a stride of 1, got {stride}")
        pads = dilation[0] * (height - 1) // 2, dilation[1] * (width - 1) // 2  # an odd rest goes after
        geometry, size = Geometry((height, width), stride, pads, dilation), x.shape[-2:]
    else:
        geometry = Geometry((height, width), stride, padding, dilation)
        size = geometry.outputs(0, x.shape[-2]), geometry.outputs(1, x.shape[-1])
        if min(size) < 1:
            raise ShapeError(
                f"a window of {(height, width)} with dilation {dilation} exceeds x of shape {x.shape} "
                f"with padding {padding}"
            )
    if max(x.shape[-2:]) + 2 * max(geometry.padding) > LARGEST:
        raise LimitError(f"padding {geometry.padding} is past what 32-bit indices reach")
    out = plan.tensor(F32, (*x.shape[:-3], outputs, *size))
    results, images = (view if len(view.shape) == 4 else view.with_axis(0) for view in (out, x))
    convolve(plan, results, images, weight, bias, geometry, groups, activation)
    return out
