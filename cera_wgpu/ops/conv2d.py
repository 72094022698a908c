"""Convolution, by PyTorch's rules."""

from numbers import Integral

from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.formats.storage import LARGEST
from cera_wgpu.formats.table import F32
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.convolution import convolve
from cera_wgpu.planning.views import View
from cera_wgpu.planning.windows import Geometry, Pair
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
    residual: "Operand | None" = None,
    kernel_size: int | Pair | None = None,
) -> Tensor:
    """Returns act(filters over images + bias) + residual, for images in NCHW or CHW order.

    The weight has shape (O, C / groups, H, W). With `kernel_size` it can be (O, C / groups * H * W), in any
    format. Padding may be "same" or "valid". For a quantized weight, the patches are written out,
    32 MiB at a time.
    """
    window = None if kernel_size is None else checks.pair("kernel_size", kernel_size, 1)
    named = padding if isinstance(padding, str) else None
    pads = "same" if named == "same" else checks.pair("padding", 0 if named == "valid" else padding, 0)
    if not isinstance(groups, (int, Integral)) or groups < 1:
        raise ShapeError(f"groups must be an integer of 1 or more, got {groups!r}")
    options = checks.pair("stride", stride, 1), pads, checks.pair("dilation", dilation, 1), int(groups)
    result: Tensor = launch(
        _plan, (x, weight, bias, residual), window, *options, checks.known_activation(activation)
    )
    return result


def _plan(
    plan: Builder,
    x: View,
    weight: View,
    bias: View | None,
    residual: View | None,
    window: Pair | None,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
    activation: str | None,
) -> View:
    checks.floats(x=x)
    checks.weights(weight=weight)
    checks.blocks_along(weight, -1, "weight", "pass it without .T")
    filters = _filter_shape(weight.shape, window)
    if len(x.shape) not in (3, 4) or len(filters) != 4 or 0 in filters[2:]:
        raise ShapeError(
            "conv2d needs x in NCHW or CHW, and a weight in OIHW or a matrix with kernel_size; "
            f"got {x.shape} and {weight.shape}"
        )
    outputs, inputs, height, width = filters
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
    residual = checks.addend("residual", residual, out.shape)
    if weight.format.quantized and len(weight.shape) == 4:
        raise FormatError("a quantized weight must be a matrix (O, C / groups * H * W), with kernel_size")
    if residual and len(residual.shape) == 3:
        residual = residual.with_axis(0)
    convolve(plan, results, images, weight, bias, geometry, groups, activation, residual)
    return out


def _filter_shape(shape: tuple[int, ...], window: Pair | None) -> tuple[int, ...]:
    if window and len(shape) == 2 and shape[1] % (window[0] * window[1]) == 0:
        return shape[0], shape[1] // (window[0] * window[1]), *window
    if window and shape[2:] != window:
        raise ShapeError(f"a weight of shape {shape} does not have a kernel_size of {window}")
    return shape
