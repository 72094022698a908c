"""The float cases: their operands, and the error of a result on a sample."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cera_wgpu.tuning.reference import row_error
from cera_wgpu.tuning.workload import sample

Operands = tuple[NDArray[np.float32], ...]


def _normal(*shapes: tuple[int, ...]) -> Operands:
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal(shape, np.float32) for shape in shapes)


@dataclass(frozen=True)
class Matmul:
    batch: int
    m: int
    k: int
    n: int

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n

    def operands(self) -> Operands:
        return _normal((self.batch, self.m, self.k), (self.batch, self.k, self.n))

    def error(self, y: NDArray[Any]) -> float:
        (a, b), rows = self.operands(), sample(self.m, 8)
        return row_error(y[:, rows], a[:, rows].astype(np.float64) @ b)


@dataclass(frozen=True)
class Convolution:
    """3×3, with as many channels out as in, and padded to keep the image's size."""

    batch: int
    channels: int
    size: int
    groups: int = 1

    @property
    def flops(self) -> int:
        return 18 * self.batch * self.channels**2 // self.groups * self.size**2

    def operands(self) -> Operands:
        images = self.batch, self.channels, self.size, self.size
        return _normal(images, (self.channels, self.channels // self.groups, 3, 3))

    def error(self, y: NDArray[Any]) -> float:
        x, w = self.operands()
        padded = np.pad(x[-1].astype(np.float64), [(0, 0), (1, 1), (1, 1)])
        windows = sliding_window_view(padded, (3, 3), axis=(1, 2)).reshape(self.groups, -1, self.size**2, 9)
        filters = w.reshape(self.groups, -1, w.shape[1], 9)
        expected = np.einsum("gcpt,goct->gop", windows, filters, optimize=True).reshape(self.channels, -1)
        return row_error(y[-1].reshape(expected.shape), expected)


def repeats(case: Matmul | Convolution) -> int:
    return min(max(int(5e11 / case.flops), 4), 128)
