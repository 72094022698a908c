"""Checks of the numbers that these operations take."""

from numbers import Integral, Real

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.tensor import Operand, Tensor


def count(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ShapeError(f"{name} must be an integer of {least} or more, got {value!r}")
    return int(value)


def amount(name: str, value: object, least: float = 0.0) -> float:
    if not isinstance(value, Real) or not least <= float(value) < 1e38:
        raise FormatError(f"{name} must be a finite number of {least} or more, got {value!r}")
    return float(value)


def tokens_in(x: Operand) -> int:
    """The size of the first axis, or 0 if there is none."""
    return sum((x if isinstance(x, Tensor) else host.numbers(x)).shape[:1])
