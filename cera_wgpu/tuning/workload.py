"""What a kernel is timed on: random operands, with a sample of the right result in float64."""

from abc import ABC, abstractmethod
from itertools import cycle
from math import isqrt
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.operands import Operand
from cera_wgpu.nn.norm import normed_linear, normed_swiglu
from cera_wgpu.ops.conv2d import conv2d
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.linear import linear
from cera_wgpu.ops.swiglu import swiglu
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.experts import Routing, multiply_experts
from cera_wgpu.planning.matmul import Options
from cera_wgpu.planning.problem import Problem
from cera_wgpu.planning.space import AnyChoice
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.device import Device
from cera_wgpu.runtime.source import Shader
from cera_wgpu.tensor import Tensor, array, from_blocks
from cera_wgpu.tuning.reference import BOUNDS, RandomWeights, normed, row_error, silu

GPU_CACHE, CPU_CACHE = 160 << 20, 32 << 20
MOST_COPIES = 2048
Values = NDArray[np.float64]


def sample(size: int, count: int) -> NDArray[np.intp]:
    """Indices that include both ends, and fall on every place in a tile."""
    inner = np.random.default_rng(size).choice(size, min(size, count), replace=False)
    return np.unique([0, size - 1, *inner])


def copies_for(device: Device, size: int) -> int:
    """How many copies of `size` bytes are more than the device's cache holds."""
    return min(ceil_div(CPU_CACHE if device.profile.cpu else GPU_CACHE, size), MOST_COPIES)


def copy_of(tensor: Tensor) -> Tensor:
    device = tensor.device
    shards = tuple(device.executor.allocate(shard.size, False) for shard in tensor.shards)
    with device.stream.guard():
        for source, target in zip(tensor.shards, shards):
            device.stream.copy(source.buffer, target.buffer, source.size)
    return Tensor(device, tensor.layout, shards)


def _plan_experts(plan: Builder, x: View, ids: View, *rest: Any) -> View:
    """One matmul over experts, gated if there are two weights."""
    *weights, fast = rest
    experts, n, _ = weights[0].shape
    out, options = plan.tensor(F32, (*ids.shape, n)), Options("silu" if weights[1:] else None, fast)
    multiply_experts(plan, out, x, Routing(ids, experts), dict(zip(("w", "up"), weights)), {}, options)
    return out


class Workload(ABC):
    problem: Any
    device: Device
    copies = 1  # of the large operands, which calls take turns at

    @abstractmethod
    def call(self) -> Tensor: ...

    @abstractmethod
    def kernel_of(self, choice: AnyChoice) -> Shader:
        """The kernel that a call launches when it gets this choice."""

    @abstractmethod
    def _excess(self, result: NDArray[Any]) -> float: ...

    def excess(self) -> float:
        """The error of one call, as a multiple of what the precision promises."""
        self._spoil()
        return self._excess(self.call().numpy())

    def _spoil(self) -> None:
        """Fills the output's buffer with NaN. The pool hands it out next, with a right result in it."""
        for shard in self.call().shards:
            self.device.stream.write(shard.buffer, 0, memoryview(b"\xff" * shard.size))


class MatmulWorkload(Workload):
    """It takes turns among copies of the weights, more than a cache holds, as the layers of a model do."""

    problem: Problem

    def __init__(self, problem: Problem, device: Device) -> None:
        self.problem, self.device, form = problem, device, problem.form
        self._batches = sample(problem.batch, 1)
        self._rows, self._columns = sample(problem.m, 24), sample(problem.n, 192)
        if form.weights[0].window:
            x, ws, weights = self._convolution(form.weights[0].window)
        else:
            self._x, x = self._matrix(form.x, problem.m, self._rows, 0)
            pairs = [self._matrix(w, problem.n, self._columns, 1 + i) for i, w in enumerate(form.weights)]
            weights, ws = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if form.experts:  # each gets its own M rows
            self._ids = array(np.arange(problem.batch).repeat(problem.m)[:, None], device=device)
            self._x = self._x.reshape(-1, problem.k)
        if form.norm:
            norm = np.linspace(0.5, 1.5, problem.k, dtype=np.float32)
            self._norm = array(norm, device=device)
            x = normed(x, norm)
        sums = [x @ w.mT for w in ws]
        sizes = [np.sqrt(np.mean(w * w) * w.shape[-2]) * np.linalg.norm(x, axis=-1) for w in ws]
        self._expected, self._floor = sums[0], sizes[0]
        if form.epilogue.gated:
            self._expected = silu(sums[0]) * sums[1]
            self._floor = sizes[0] * sizes[1] / np.sqrt(2 * len(self._columns))
        self.copies = copies_for(device, sum(w.nbytes for w in weights))
        self._weights = cycle([weights, *([copy_of(w) for w in weights] for _ in range(self.copies - 1))])
        device.synchronize()

    def _random(self, operand: Operand, shape: tuple[int, ...], seed: int) -> tuple[Tensor, RandomWeights]:
        random = RandomWeights(operand.format, shape, seed)
        return from_blocks(random.blocks, operand.format.name, shape, device=self.device), random

    def _matrix(
        self, operand: Operand, count: int, rows: NDArray[np.intp], seed: int
    ) -> tuple[Tensor, Values]:
        """(batch, count, K) on the device, and the sampled rows."""
        problem = self.problem
        batch = (problem.batch,) if problem.batch > 1 or problem.form.experts else ()
        if operand.kind == "columns":
            tensor, random = self._random(operand, (*batch, problem.k, count), seed)
            return tensor.mT, random.values(self._batches if batch else ...).mT[..., rows, :]
        tensor, random = self._random(operand, (*batch, count, problem.k), seed)
        return tensor, random.values(np.ix_(self._batches, rows) if batch else rows)

    def _convolution(self, window: tuple[int, int]) -> tuple[Values, list[Values], list[Tensor]]:
        """Images as near to square as N allows, with a stride of 1."""
        problem, form = self.problem, self.problem.form
        height = max(size for size in range(1, isqrt(problem.n) + 1) if problem.n % size == 0)
        width, channels = problem.n // height, problem.k // (window[0] * window[1])
        self._x, filters = self._random(form.x, (problem.m, channels, *window), 0)
        shape = problem.batch, channels, height + window[0] - 1, width + window[1] - 1
        images, pixels = self._random(form.weights[0], shape, 1)
        windows = sliding_window_view(pixels.values(self._batches), window, axis=(2, 3))
        patches = windows[:, :, self._columns // width, self._columns % width].swapaxes(1, 2)
        x = filters.values(self._rows).reshape(-1, problem.k)
        return x, [patches.reshape(*patches.shape[:2], problem.k)], [images]

    def kernel_of(self, choice: AnyChoice) -> Shader:
        return self.problem.launched(choice)[0]

    def call(self) -> Tensor:
        weights = next(self._weights)
        form, precision = self.problem.form, "fast" if self.problem.fast else "exact"
        if form.weights[0].window:
            return conv2d(weights[0], self._x)
        if form.experts:
            result: Tensor = launch(_plan_experts, (self._x, self._ids, *weights), self.problem.fast)
            return result
        if form.epilogue.gated:
            gate, up = weights
            if form.norm:
                return normed_swiglu(self._x, self._norm, gate, up, precision=precision)
            return swiglu(self._x, gate, up, precision=precision)
        if form.norm:
            return normed_linear(self._x, self._norm, weights[0], precision=precision)
        return linear(self._x, weights[0], precision=precision)

    def _excess(self, result: NDArray[Any]) -> float:
        problem = self.problem
        y = result.reshape(problem.batch, problem.m, problem.n)
        if not np.isfinite(y).all():
            return np.inf
        narrow = len(self._columns) < 64
        bound = BOUNDS["fast" if problem.fast else "exact"] * 3 ** (narrow + problem.form.epilogue.gated)
        sampled = y[np.ix_(self._batches, self._rows, self._columns)]
        return float(row_error(sampled, self._expected, self._floor * narrow) / bound)
