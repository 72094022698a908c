"""Converts lists, NumPy arrays and torch tensors to the contiguous arrays that are uploaded."""

import operator
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, LimitError, ShapeError
from cera_wgpu.formats.table import BOOL, F16, F32, I32, Format

NUMPY_TYPES: dict[Format, type[np.generic]] = {
    F32: np.float32,
    F16: np.float16,
    I32: np.int32,
    BOOL: np.int32,
}
"""The type in which each format's elements are stored."""

F32_INTEGERS = 2**24  # f32 holds every integer up to this size


@contextmanager
def memory() -> Iterator[None]:
    """Turns a MemoryError into a LimitError."""
    try:
        yield
    except MemoryError as error:
        raise LimitError(f"the host is out of memory: {error}") from None


def numbers(value: Any) -> NDArray[Any]:
    """Returns the value as an array of booleans, integers or floats, and refuses anything else."""
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        # A model's weights track gradients and are often bf16, and NumPy refuses both.
        value = value.detach().float() if value.dtype == torch.bfloat16 else value.detach()
    if (masked := sys.modules.get("numpy.ma")) and isinstance(value, masked.MaskedArray):  # a slow import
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


def natural_format(array: NDArray[Any]) -> Format:
    """Returns the format that an array gets when no dtype is named."""
    if array.dtype.kind == "f":
        return float_format(array)
    return BOOL if array.dtype.kind == "b" else I32


def float_format(array: NDArray[Any]) -> Format:
    """Returns the format in which an array is uploaded for arithmetic in floats."""
    return F16 if array.dtype.kind == "f" and array.dtype.itemsize == 2 else F32


def inexact_integer(array: NDArray[Any]) -> int | None:
    """Returns the first of an array's integers that f32 would round, or None if there is none."""
    if array.dtype.kind not in "iu" or (not array.shape and abs(int(array)) <= F32_INTEGERS):
        return None
    with np.errstate(invalid="ignore"):
        changed = array[array.astype(np.float32).astype(array.dtype) != array]
    return int(changed[0]) if changed.size else None


def converted(array: NDArray[Any], format: Format) -> NDArray[Any]:
    """Returns a contiguous array as one of NUMPY_TYPES. A value that the format cannot hold is refused."""
    if format is BOOL:
        return np.asarray(array != 0, np.int32, order="C")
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
