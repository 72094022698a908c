"""What the array API standard lets a program ask about dtypes."""

from typing import NamedTuple

from cera_wgpu.errors import FormatError
from cera_wgpu.formats import host
from cera_wgpu.formats.table import I32, Format, lookup
from cera_wgpu.tensor import Operand, Tensor

_FLOATS = {"f32": (32, 23, 127), "f16": (16, 10, 15), "bf16": (16, 7, 127)}  # bits, of fraction, top exponent
_KINDS = {
    "bool": ("bool",),
    "signed integer": ("i32",),
    "unsigned integer": (),
    "integral": ("i32",),
    "real floating": tuple(_FLOATS),
    "complex floating": (),
    "numeric": ("i32", *_FLOATS),
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: str


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: str


def _format(value: "str | Operand") -> Format:
    if isinstance(value, Tensor):
        return value.layout.format
    return lookup(value) if isinstance(value, str | type) else host.natural_format(host.numbers(value))


def finfo(type: str | Tensor, /) -> FloatInfo:
    """Returns the limits of f32, f16 or bf16."""
    if (name := _format(type).name) not in _FLOATS:
        raise FormatError(f"finfo takes f32, f16 or bf16, got {name}")
    bits, fraction, top = _FLOATS[name]
    largest = (2 - 2.0**-fraction) * 2.0**top
    return FloatInfo(bits, 2.0**-fraction, largest, -largest, 2.0 ** (1 - top), name)


def iinfo(type: str | Tensor, /) -> IntegerInfo:
    """Returns the limits of i32."""
    if (format := _format(type)) is not I32:
        raise FormatError(f"iinfo takes i32, got {format}")
    return IntegerInfo(32, 2**31 - 1, -(2**31), "i32")


def isdtype(dtype: str, kind: str | tuple[str, ...]) -> bool:
    """Returns whether a dtype is another, or of a kind such as "integral" or "real floating"."""
    kinds = kind if isinstance(kind, tuple) else (kind,)
    return any(lookup(dtype).name in (_KINDS[one] if one in _KINDS else [lookup(one).name]) for one in kinds)


def result_type(*arrays_and_dtypes: "str | Operand") -> str:
    """Returns the dtype that `concat` or `maximum` gives for Tensors of these dtypes."""
    names = {_format(value).name for value in arrays_and_dtypes}
    return "bool" if names == {"bool"} else "i32" if names <= {"bool", "i32"} else "f32"


def can_cast(from_: str | Tensor, to: str, /) -> bool:
    """Returns whether `astype` keeps every value of the first dtype."""
    source, target = _format(from_).name, lookup(to)
    widens = (source == "bool" and not target.quantized) or (source in _FLOATS and target.name == "f32")
    return widens or source == target.name
