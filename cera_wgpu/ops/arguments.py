"""Checks of operands that come from the host.

Inside a compiled function an array argument is a placeholder Tensor. Its checks are recorded, and each replay
runs them on the array that it was called with.
"""

from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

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
            raise FormatError(
                f"the integer {integer} would be rounded to f32; write it as a float, "
                "or compute with i32 Tensors, which cw.array makes of integers"
            )

    if not isinstance(operand, Tensor) or operand.layout.format is I32:
        check_on_host(operand, check)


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
