"""Arrays as people have them, to the contiguous ones that are uploaded."""

import operator
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.formats.table import F16, F32, I32, Format

NUMPY_TYPES: dict[Format, type[np.generic]] = {F32: np.float32, F16: np.float16, I32: np.int32}


@contextmanager
def memory() -> Iterator[None]:
    """Around the host's copy of a whole tensor."""
    try:
        yield
    except MemoryError as error:
        raise LimitError(f"the host is out of memory: {error}") from None


def numbers(value: Any) -> NDArray[Any]:
    """An array of booleans, integers or floats."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        # A model's weights track gradients and are often bf16, and NumPy refuses both.
        value = value.detach().float() if value.dtype == torch.bfloat16 else value.detach()
    if isinstance(value, np.ma.MaskedArray):
        raise FormatError("a masked array would lose its mask; pass array.filled(value)")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"not an array: {error}") from None
    except (TypeError, RuntimeError) as error:
        raise FormatError(f"cannot read this {type(value).__name__} as an array: {error}") from None
    if array.dtype.kind == "O" and any(isinstance(n, int) and n.bit_length() > 63 for n in array.flat):
        raise FormatError("an integer does not fit 64 bits; write it as a float")
    if array.dtype.kind not in "biuf":
        raise FormatError(f"expected real numbers, got a {type(value).__name__} of dtype {array.dtype}")
    return array


def natural_format(array: NDArray[Any], integers: Format = I32) -> Format:
    if array.dtype.kind != "f":
        return integers
    return F16 if array.dtype.itemsize == 2 else F32


def converted(array: NDArray[Any], format: Format) -> NDArray[Any]:
    """A contiguous array in f32, f16 or i32. A value that the format cannot hold is refused."""
    try:
        with np.errstate(over="raise", invalid="raise" if format is I32 else "ignore", under="ignore"):
            result = np.asarray(array, NUMPY_TYPES[format], order="C")
    except FloatingPointError:
        with np.errstate(all="ignore"):
            cast = array.astype(NUMPY_TYPES[format])
            lost = cast != array if format is I32 else np.isinf(cast) & np.isfinite(array)
        raise FormatError(f"{array[lost][0]} does not fit {format}") from None
    if format is I32 and array.dtype != np.int32 and (changed := array[result != array]).size:
        raise FormatError(f"{changed[0]} does not fit i32")
    return result


def sizes(shape: SupportsIndex | Iterable[SupportsIndex]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape)) if isinstance(shape, Iterable) else (operator.index(shape),)
    except TypeError:
        raise ShapeError(f"a shape is made of integers, got {shape!r}") from None
