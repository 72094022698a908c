"""The benchmarks' workload: matmuls that each wait for the last, over more weights than a cache holds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.table import lookup
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.ops.compile import compile
from cera_wgpu.ops.linear import linear
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor, array, from_blocks
from cera_wgpu.tuning.reference import RandomWeights, matmul_error
from cera_wgpu.tuning.workload import sample


@lru_cache(1)
def _pair(dtype: str, width: int, hidden: int) -> list[RandomWeights]:
    """Scaled so that the values keep their size along a chain."""
    shapes, rms = [(hidden, width), (width, hidden)], (width * hidden) ** -0.25
    return [RandomWeights(lookup(dtype), shape, seed, rms) for seed, shape in enumerate(shapes)]


@lru_cache(1)
def _uploaded(chain: "Chain", device: Device) -> list[Tensor]:
    pairs = zip(chain.blocks(), cycle(chain.weights))
    return [from_blocks(blocks, chain.dtype, w.shape, device=device) for blocks, w in pairs]


@dataclass(frozen=True)
class Chain:
    """`m` rows go from `width` to `hidden` features and back, again and again."""

    dtype: str
    m: int
    width: int = 4096
    hidden: int = 14336
    small: bool = False  # for a CPU: one copy, and one round

    @property
    def weights(self) -> list[RandomWeights]:
        return _pair(self.dtype, self.width, self.hidden)

    def blocks(self) -> Iterator[NDArray[np.uint8]]:
        """The bytes of every copy, in the order of their use. The last two are `weights` as they are.

        The others have their rows rotated, since the powers of one matrix would grow beyond f16.
        """
        up, down = (w.blocks for w in self.weights)
        for shift in reversed(range(self.copies)):
            yield np.roll(up, shift * (len(up) // self.hidden))
            yield down

    @property
    def x(self) -> NDArray[np.float32]:
        return np.random.default_rng(self.m).standard_normal((self.m, self.width), np.float32)

    @property
    def bytes(self) -> int:
        """Of one weight, as GGUF stores it."""
        format = lookup(self.dtype)
        return self.width * self.hidden // format.block * format.block_bytes

    @property
    def flops(self) -> int:
        return 2 * self.m * self.width * self.hidden

    @property
    def copies(self) -> int:
        return 1 if self.small else min(max(ceil_div(250_000_000, 2 * self.bytes), 4), 256)

    @property
    def length(self) -> int:
        """Enough matmuls to hide the cost of starting and of waiting."""
        wanted = 1 if self.small else min(2e12 / self.flops, 256)
        return 2 * self.copies * max(round(wanted / 2 / self.copies), 1)

    def error(self, last: Sequence[NDArray[Any]]) -> float:
        """Of the last two matmuls, given the last three values, on a sample of rows and columns."""
        rows, errors = sample(self.m, 8), []
        for x, y, w in zip(last, last[1:], self.weights):
            if not (np.isfinite(y).all() and y.any()):
                return np.inf
            columns = sample(w.shape[0], 256)
            errors.append(matmul_error(y[np.ix_(rows, columns)], x[rows], w.values(columns)))
        return max(errors)

    def on(self, device: Device, precision: str) -> Callable[[], tuple[Tensor, ...]]:
        """A function that launches the chain, and gives its last three values."""
        weights = _uploaded(Chain(self.dtype, 1, self.width, self.hidden, self.small), device)

        @compile
        def run(x: Tensor) -> tuple[Tensor, ...]:
            values = [x]
            for w in islice(cycle(weights), self.length):
                values = [*values[-2:], linear(values[-1], w, precision=precision)]
            return tuple(values)

        x = array(self.x, device=device)
        return lambda: run(x)
