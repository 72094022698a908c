"""The operations that work element by element, with NumPy's broadcasting."""

from functools import lru_cache
from typing import Any

from cera_wgpu.errors import FormatError
from cera_wgpu.formats import host
from cera_wgpu.formats.storage import lay_out
from cera_wgpu.formats.table import F32, I32, lookup
from cera_wgpu.kernels.functions import Function, overloads
from cera_wgpu.ops import checks, fusion
from cera_wgpu.ops.launch import device_of, launch
from cera_wgpu.ops.take import dequantized
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import call_into
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Operand, Tensor, array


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
    """Returns a's elements where the condition is not zero, and b's elsewhere."""
    return apply("where", condition, a, b)


def apply(name: str, *operands: Operand) -> Tensor:
    """Returns the result of a function of lib/functions.wgsl."""
    if not fusion.fuses.get() and all(type(operand) is Tensor for operand in operands):
        result: Tensor = launch(_plan, operands, name)  # which checks only once for each signature
        return result
    device, values = device_of(operands), [checks.dense(name, operand) for operand in operands]
    function = _overload(name, tuple(map(checks.kind_of, values)))
    shape = checks.broadcast("the shapes", *(value.shape for value in values))
    layout = lay_out(lookup(function.result), shape, device.profile.binding_bytes)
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
    """Integers from the host count as floats, unless they meet an i32 Tensor or the result is i32 anyway."""
    fitting = [
        function
        for function in overloads(name)
        if all(type == "f32" or kind != "float" for type, kind in zip(function.arguments, kinds, strict=True))
    ]
    if "integer" in kinds:
        return fitting[0]
    return next(function for function in fitting if function.result == fitting[-1].result)


def _argument(value: Any, type: str, device: Device) -> fusion.Argument:
    """A number travels with the launch's parameters, and an array is uploaded."""
    if isinstance(value, Tensor):
        return value
    if value.shape:
        return array(value, "i32" if type == "i32" else host.natural_format(value, F32).name, device=device)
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
            f"astype gives f32, f16, bf16 or i32, got {dtype!r}; quantize makes the other formats"
        )
    if source.quantized:
        return astype(dequantized(tensor), dtype)
    if format is I32:
        return apply("to_i32", tensor)
    if format is F32:
        return apply("to_f32", tensor)
    with fusion.fusing():
        return fusion.stored_as(apply("to_f32", tensor), format)
