"""The array API standard's elementwise functions, beyond the few in elementwise.py."""

from typing import Protocol

from cera_wgpu.ops import checks, fusion
from cera_wgpu.ops.elementwise import apply, maximum, minimum
from cera_wgpu.tensor import Operand, Tensor


class Unary(Protocol):
    def __call__(self, x: Operand) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x1: Operand, x2: Operand, /) -> Tensor: ...


def _unary(name: str, meaning: str) -> Unary:
    def function(x: Operand) -> Tensor:
        return apply(name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Returns {meaning}, element by element."
    return function


def _binary(name: str, meaning: str, mirrors: str | None = None) -> Binary:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        return apply(mirrors, x2, x1) if mirrors else apply(name, x1, x2)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Returns {meaning}, element by element."
    return function


add = _binary("add", "x1 + x2")
subtract = _binary("subtract", "x1 - x2")
multiply = _binary("multiply", "x1 * x2")
divide = _binary("divide", "x1 / x2")
floor_divide = _binary("floor_divide", "x1 // x2")
remainder = _binary("remainder", "x1 % x2, which has the sign of x2")
negative = _unary("negative", "-x")
positive = _unary("positive", "+x")
sign = _unary("sign", "-1, 0 or 1, or NaN for NaN")
copysign = _binary("copysign", "the size of x1 with the sign of x2")
nextafter = _binary("nextafter", "the f32 that follows x1 in the direction of x2")
hypot = _binary("hypot", "sqrt(x1² + x2²), without overflow on the way")

ceil = _unary("ceil", "x rounded up")
floor = _unary("floor", "x rounded down")
trunc = _unary("trunc", "x rounded toward zero")
round = _unary("round", "the nearest whole number, or the even one of two")

expm1 = _unary("expm1", "exp(x) - 1, accurate also near 0")
log1p = _unary("log1p", "log(1 + x), accurate also near 0")
log2 = _unary("log2", "the logarithm to base 2")
log10 = _unary("log10", "the logarithm to base 10")
logaddexp = _binary("logaddexp", "log(exp(x1) + exp(x2)), without overflow on the way")

sin = _unary("sin", "the sine, accurate for any x")
cos = _unary("cos", "the cosine, accurate for any x")
tan = _unary("tan", "the tangent, accurate for any x")
asin = _unary("asin", "the inverse sine")
acos = _unary("acos", "the inverse cosine")
atan = _unary("atan", "the inverse tangent")
atan2 = _binary("atan2", "the angle of the point at y = x1 and x = x2")
sinh = _unary("sinh", "the hyperbolic sine")
cosh = _unary("cosh", "the hyperbolic cosine")
asinh = _unary("asinh", "the inverse hyperbolic sine")
acosh = _unary("acosh", "the inverse hyperbolic cosine")
atanh = _unary("atanh", "the inverse hyperbolic tangent")

equal = _binary("equal", "x1 == x2")
not_equal = _binary("not_equal", "x1 != x2")
less = _binary("less", "x1 < x2")
less_equal = _binary("less_equal", "x1 <= x2")
greater = _binary("greater", "x1 > x2", mirrors="less")
greater_equal = _binary("greater_equal", "x1 >= x2", mirrors="less_equal")
isfinite = _unary("isfinite", "whether x is neither infinite nor NaN")
isinf = _unary("isinf", "whether x is infinite")
isnan = _unary("isnan", "whether x is NaN")
signbit = _unary("signbit", "whether the sign bit is set, as it is for -0.0")

logical_and = _binary("logical_and", "whether both are true")
logical_or = _binary("logical_or", "whether either is true")
logical_xor = _binary("logical_xor", "whether exactly one is true")
logical_not = _unary("logical_not", "whether x is false or zero")
bitwise_and = _binary("bitwise_and", "x1 & x2")
bitwise_or = _binary("bitwise_or", "x1 | x2")
bitwise_xor = _binary("bitwise_xor", "x1 ^ x2")
bitwise_invert = _unary("bitwise_invert", "~x")
bitwise_left_shift = _binary("bitwise_left_shift", "x1 << x2")
bitwise_right_shift = _binary("bitwise_right_shift", "x1 >> x2")


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """Returns x1 ** x2 as f32, element by element."""
    squares = isinstance(x2, int | float) and x2 == 2
    return apply("square", x1) if squares else apply("power", x1, x2)


def square(x: Operand) -> Tensor:
    """Returns x * x, element by element."""
    values = checks.dense("square", x)
    return apply("square", values) if checks.kind_of(values) == "f32" else multiply(values, values)


def reciprocal(x: Operand) -> Tensor:
    """Returns 1 / x, element by element."""
    return divide(1.0, x)


@fusion.fused
def clip(x: Operand, min: "Operand | None" = None, max: "Operand | None" = None) -> Tensor:
    """Returns x held between `min` and `max`, or NaN where any of them is NaN."""
    if max is None:
        return positive(x) if min is None else maximum(x, min)
    if min is not None and isinstance(max, Tensor) and Tensor not in (type(x), type(min)):
        return maximum(minimum(x, max), minimum(min, max))  # `max` may be the only one with a device
    return minimum(x if min is None else maximum(x, min), max)
