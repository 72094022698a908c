"""Checks of operands that come from the host.

Inside a compiled function an array argument is a placeholder Tensor. Its checks are recorded, and each replay
runs them on the array that it was called with.
"""

from collections.abc import Callable
from math import prod
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, RowIndexError
from cera_wgpu.formats import host
from cera_wgpu.formats.indexing import viewed
from cera_wgpu.formats.table import F32, I32, Format
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.executor import effect
from cera_wgpu.runtime.memory import Allocation
from cera_wgpu.tensor import Operand, Tensor, array

Source: TypeAlias = Callable[[], NDArray[Any]]
"""Gives the values that the replay in progress was called with."""

_sources: "WeakKeyDictionary[Allocation, Source]" = WeakKeyDictionary()


def register(placeholder: Tensor, source: Source) -> None:
    """Notes where the values of a contiguous Tensor come from."""
    _sources[placeholder.shards[0]] = source


def source_of(tensor: Tensor) -> Source | None:
    layout = tensor.layout
    if not layout.from_host or not (source := _sources.get(tensor.shards[0])):
        return None
    return lambda: viewed(source().ravel(), layout)


def check_on_host(operand: Tensor | NDArray[Any], check: Callable[[NDArray[Any]], None]) -> None:
    """Runs a check on an array now, or before each replay on the array that a placeholder stands for."""
    if not isinstance(operand, Tensor):
        check(operand)
    elif source := source_of(operand):
        effect(lambda: check(source()))


def check_exact(operand: Tensor | NDArray[Any]) -> None:
    """Refuses host integers that f32 would round."""

    def check(values: NDArray[Any]) -> None:
        if (integer := host.inexact_integer(values)) is not None:
            raise _rounding(integer)

    if not isinstance(operand, Tensor) or operand.layout.format is I32:
        check_on_host(operand, check)


def check_exact_result(compute: np.ufunc, a: Tensor | NDArray[Any], b: Tensor | NDArray[Any]) -> None:
    """Refuses a sum or a product of two host integers that f32 would round."""
    sources = [source_of(each) if isinstance(each, Tensor) else each.view for each in (a, b)]

    def check() -> None:
        x, y = (np.asarray(source(), np.float64) for source in sources if source)
        largest = [np.abs(each).max(initial=0) for each in (x, y)]
        if max(sum(largest), prod(largest)) > host.F32_INTEGERS:
            exact = np.asarray(compute(x, y))
            if (rounded := exact[exact.astype(np.float32) != exact]).size:
                raise _rounding(int(rounded[0]))

    if all(sources):
        effect(check) if Tensor in (type(a), type(b)) else check()


def _rounding(integer: int) -> FormatError:
    return FormatError(
        f"the integer {integer} would be rounded to f32; write it as a float, "
        "or compute with i32 Tensors, which cw.array makes of integers"
    )


def operand_for(format: Format, operand: Tensor | NDArray[Any], device: Device) -> Tensor:
    """Returns an operand whose elements go unchanged into a result of this format, as a Tensor."""
    if format is F32:
        check_exact(operand)
    if isinstance(operand, Tensor):
        return operand
    return array(operand, (host.float_format(operand) if format is F32 else format).name, device=device)


def indices_in(indices: Operand, valid: range, what: str, device: Device) -> Tensor:
    """Returns the indices as an i32 Tensor. Those that come from the host must be valid."""

    def check(values: NDArray[Any]) -> None:
        if values.size and values.dtype.kind not in "iu":
            raise FormatError(f"indices must be integers, got {values.dtype}")
        if (outside := values[(values < valid.start) | (values >= valid.stop)]).size:
            raise RowIndexError(f"index {outside[0]} is out of range for {what}")

    if not isinstance(indices, Tensor):
        check(values := host.numbers(indices))
        return array(values, "i32", device=device)
    if indices.layout.format is not I32:
        raise FormatError(f"indices must be integers, got {indices.dtype}; convert them with astype('i32')")
    check_on_host(indices, check)
    return indices
