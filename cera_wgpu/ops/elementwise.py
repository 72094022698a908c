"""The operations that work element by element, with NumPy's broadcasting."""

from functools import lru_cache
from typing import Any

import numpy as np

from cera_wgpu.errors import FormatError
from cera_wgpu.formats import host
from cera_wgpu.formats.storage import lay_out
from cera_wgpu.formats.table import BOOL, F32, I32, lookup
from cera_wgpu.kernels.functions import TYPES, Function, overloads
from cera_wgpu.ops import checks, fusion
from cera_wgpu.ops.arguments import check_exact, check_exact_result
from cera_wgpu.ops.launch import device_of, launch
from cera_wgpu.ops.take import dequantized
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import call_into
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Operand, Tensor, array

_GROWING: dict[str, np.ufunc] = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}


def exp(x: Operand) -> Tensor:
    """Returns e to the power of each element."""
    return apply("exp", x)


def log(x: Operand) -> Tensor:
    """Returns the natural logarithm of each element: -inf for zero, and NaN for a negative one."""
    return apply("log", x)


def sqrt(x: Operand) -> Tensor:
    """Returns the square root of each element, or NaN for a negative one."""
    return apply("sqrt", x)


def tanh(x: Operand) -> Tensor:
    """Returns the hyperbolic tangent of each element."""
    return apply("tanh", x)


def abs(x: Operand) -> Tensor:
    """Returns the absolute value of each element."""
    return apply("abs", x)


def maximum(a: Operand, b: Operand) -> Tensor:
    """Returns the larger of each pair of elements, or NaN where either is NaN."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """Returns the smaller of each pair of elements, or NaN where either is NaN."""
    return apply("minimum", a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """Returns a's elements where the condition is true or not zero, and b's elsewhere."""
    return apply("where", condition, a, b)


def apply(name: str, *operands: Operand) -> Tensor:
    """Returns the result of a function of lib/functions.wgsl."""
    if not fusion.fuses.get() and all(type(operand) is Tensor for operand in operands):
        result: Tensor = launch(_plan, operands, name)  # which checks only once for each signature
        return result
    device, values = device_of(operands), [checks.dense(name, operand) for operand in operands]
    function = _overload(name, kinds := tuple(map(checks.kind_of, values)))
    shape = checks.broadcast("the shapes", *(value.shape for value in values))
    layout = lay_out(lookup(function.result), shape, device.profile.binding_bytes)
    if len(overloads(name)) > 1:  # integers have a version of their own, so they are expected to be exact
        for value, type_name in zip(values, function.arguments):
            if type_name == "f32":
                check_exact(value)
    if name in _GROWING and kinds == ("host integer", "host integer"):
        check_exact_result(_GROWING[name], *values)
    arguments = [_argument(value, type, device) for value, type in zip(values, function.arguments)]
    return fusion.call(device, layout, function, arguments)


def _plan(plan: Builder, *operands: Any) -> View:
    *views, name = operands
    function = _overload(name, tuple(checks.kind_of_layout(name, view.layout) for view in views))
    out = plan.tensor(
        lookup(function.result), checks.broadcast("the shapes", *(view.shape for view in views))
    )
    return call_into(plan, function, out, views)


@lru_cache(1024)
def _overload(name: str, kinds: tuple[str, ...]) -> Function:
    """Returns the narrowest version of a function that takes operands of these kinds."""
    widths = [TYPES.index("i32" if kind == "host integer" else kind) for kind in kinds]
    fitting = [
        function
        for function in overloads(name)
        if all(TYPES.index(type) >= width for type, width in zip(function.arguments, widths, strict=True))
    ]
    if not fitting:
        raise FormatError(f"{name} takes bool or i32, got a float; compare it to get a bool")
    if "i32" in kinds or "bool" in kinds:
        return fitting[0]
    # Host integers count as floats, unless the result's type is the same either way.
    return next(function for function in fitting if function.result == fitting[-1].result)


def _argument(value: Any, type: str, device: Device) -> fusion.Argument:
    """A number travels with the launch's parameters, and an array is uploaded."""
    if isinstance(value, Tensor):
        return value
    if value.shape:
        return array(value, host.float_format(value).name if type == "f32" else type, device=device)
    number: int | float = host.converted(value, lookup(type)).item()
    return number


def astype(tensor: Tensor, dtype: str) -> Tensor:
    source, format = tensor.layout.format, lookup(dtype)
    if format is source:
        return (
            tensor.viewed_as(tensor.layout._replace(from_host=False)) if tensor.layout.from_host else tensor
        )
    if format.quantized:
        raise FormatError(
            f"astype gives f32, f16, bf16, i32 or bool, got {dtype!r}; quantize makes the other formats"
        )
    if source.quantized:
        return astype(dequantized(tensor), dtype)
    if format is I32 and source is BOOL:
        return tensor.viewed_as(tensor.layout._replace(format=I32))
    if format.integral:
        return apply(f"to_{format}", tensor)
    if format is F32:
        return apply("to_f32", tensor)
    with fusion.fusing():
        return fusion.stored_as(apply("to_f32", tensor), format)
