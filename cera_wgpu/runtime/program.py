"""What planning hands to a device: launches over numbered buffers, with no GPU object in them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cera_wgpu.runtime.source import Shader


@dataclass(frozen=True)
class Launch:
    shader: Shader
    groups: int | tuple[int, int, int]  # a count is folded into the three axes
    parameters: Mapping[str, int | float]
    slots: Mapping[str, int]  # by the name of the binding
    work: int = 0  # about the number of multiplications
    memo: tuple[int, int] | None = None  # (an input's slot, a slot that depends on nothing else)
    route: str | None = None  # in place of the device's


@dataclass(frozen=True)
class Program:
    """The first slots are the inputs' buffers, in order; the others are made on first use."""

    inputs: int
    sizes: tuple[int, ...]  # bytes, for the slots after the inputs
    launches: tuple[Launch, ...]
    outputs: tuple[tuple[Any, tuple[int, ...]], ...]  # each one's layout and slots
