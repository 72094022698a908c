"""The host's side of a compiled function's array arguments, so that each replay can check its indices."""

from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, RowIndexError
from cera_wgpu.formats import host
from cera_wgpu.formats.indexing import viewed
from cera_wgpu.formats.table import I32
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.executor import effect
from cera_wgpu.runtime.memory import Allocation
from cera_wgpu.tensor import Operand, Tensor, array

Source: TypeAlias = Callable[[], NDArray[Any]]
"""Gives the values that the replay in progress was called with."""

_sources: "WeakKeyDictionary[Allocation, Source]" = WeakKeyDictionary()


def register(stand_in: Tensor, source: Source) -> None:
    """Notes where the values of a contiguous Tensor come from."""
    _sources[stand_in.shards[0]] = source


def source_of(tensor: Tensor) -> Source | None:
    layout = tensor.layout
    if not layout.from_host or not (source := _sources.get(tensor.shards[0])):
        return None
    return lambda: viewed(source().ravel(), layout)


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
        raise FormatError(f"indices must be integers, got {indices.dtype}")
    if source := source_of(indices):
        effect(lambda: check(source()))
    return indices
