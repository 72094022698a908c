"""Finding the cases that reach each kernel, by planning them on operands that have no memory."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import LimitError, ShapeError
from cera_wgpu.formats.storage import lay_out
from cera_wgpu.formats.table import FORMATS
from cera_wgpu.runtime.ahead import Trace, placeholder
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.source import Shader
from cera_wgpu.tensor import Tensor, array, from_blocks
from cera_wgpu.tuning.reference import RandomWeights, row_error
from cera_wgpu.tuning.workload import sample

RMS = 0.02  # of trained weights, at which the scales of some formats are f16 subnormals
Values = NDArray[np.float64]


class Check(NamedTuple):
    call: Callable[[], Tensor]
    error: Callable[[NDArray[Any]], float]  # of its result


def against(call: Callable[[], Tensor], expected: Callable[[], NDArray[Any]], part: Any = ...) -> Check:
    """Compares the result, or a part of it, with what NumPy says."""

    def error(result: NDArray[Any]) -> float:
        wanted = expected()
        right_shape = result.ndim == wanted.ndim and result[part].shape == wanted.shape
        return row_error(result[part], wanted) if right_shape and np.isfinite(result).all() else inf

    return Check(call, error)


class Inputs:
    """Random operands on a device. Each case has its own, so that a stale result cannot pass."""

    def __init__(self, device: Device, seed: str) -> None:
        self.device, self._rng = device, np.random.default_rng(list(seed.encode()))

    def normal(self, *shape: int, mean: float = 0, spread: float = 1) -> tuple[Tensor, Values]:
        values = mean + spread * self._rng.standard_normal(shape, np.float32)
        return array(values, device=self.device), values.astype(np.float64)

    def rows_to_check(self, n: int, k: int) -> NDArray[np.intp]:
        """All the rows of a weight, or a sample if it is large."""
        return sample(n, max((1 << 23) // k, 128))

    def weights(self, dtype: str, n: int, k: int) -> tuple[Tensor, Values]:
        """A matrix, and the values of its `rows_to_check`."""
        w = RandomWeights(FORMATS[dtype], (n, k), int(self._rng.integers(1 << 30)), RMS)
        return from_blocks(w.blocks, dtype, (n, k), device=self.device), w.values(self.rows_to_check(n, k))


class _Blanks(Inputs):
    def __init__(self, device: Device) -> None:
        self.device = device

    def _blank(self, dtype: str, shape: tuple[int, ...]) -> tuple[Tensor, Values]:
        layout = lay_out(FORMATS[dtype], shape, self.device.profile.binding_bytes)
        return Tensor(self.device, layout, tuple(map(placeholder, layout.shard_bytes()))), np.empty(0)

    def normal(self, *shape: int, mean: float = 0, spread: float = 1) -> tuple[Tensor, Values]:
        return self._blank("f32", shape)

    def rows_to_check(self, n: int, k: int) -> NDArray[np.intp]:
        return np.empty(0, np.intp)

    def weights(self, dtype: str, n: int, k: int) -> tuple[Tensor, Values]:
        return self._blank(dtype, (n, k))


@dataclass
class Case:
    row: str
    column: str
    label: str
    bound: float
    prepare: Callable[[Inputs], Check]
    kernels: list[tuple[Shader, str | None]] = field(default_factory=list)  # with their routes
    known: bool = False  # whether `kernels` is filled in

    def planned(self, device: Device) -> "Case":
        """Fills in `kernels`. There are none if the format or the device cannot have these sizes."""
        if not self.known:
            with suppress(ShapeError, LimitError):
                self.kernels = list(Trace().follow(lambda: self.prepare(_Blanks(device)).call()).kernels)
        return self

    def marks(self, full: bool) -> set[Hashable]:
        """What it adds to a selftest: its kernels, or unless `full`, their settings whatever the operands."""
        if full:
            return {kernel for kernel, _ in self.kernels}
        return {mark for kernel, _ in self.kernels for mark in settings(kernel)}


def settings(kernel: Shader) -> Iterator[Hashable]:
    """A kernel's plain fields, and apart from them whether its work is split, and how it stores."""
    plain = {name: value for name, value in vars(kernel).items() if isinstance(value, int | str | tuple)}
    yield kernel.variant, plain.pop("split", None), plain.pop("quads", None)
    yield kernel.variant, *plain.items()


def cover(
    device: Device,
    rows: Sequence[str],
    first: Iterable[Case],
    sizes: Iterable[Callable[[str], Case]],
    full: bool,
) -> list[Case]:
    """The `first` cases, and then the earliest of the `sizes` that reaches each kernel that those leave out.

    Unless `full`, the rows take turns at a kernel's settings.
    """
    chosen = [case.planned(device) for case in first]
    seen = set[Hashable]().union(*(case.marks(full) for case in chosen))
    turns = cycle(rows)
    for case_for in sizes:
        for row in rows if full else rows[:1]:
            case = case_for(row).planned(device)
            if (marks := case.marks(full)) <= seen:
                continue
            seen |= marks
            if not full and (other := case_for(next(turns)).planned(device)).marks(full) == marks:
                case = other
            chosen.append(case)
    return chosen
