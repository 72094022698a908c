"""The cases of `selftest` for the operations that are neither a matmul nor attention."""

from collections.abc import Callable
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cera_wgpu import nn
from cera_wgpu.ops import elementwise, mathematics, reductions, statistics
from cera_wgpu.ops.take import take_along_axis
from cera_wgpu.runtime.device import Device
from cera_wgpu.selftest.survey import Case, Check, Inputs, against, cover
from cera_wgpu.tensor import Tensor
from cera_wgpu.tuning.reference import BOUNDS, normed, rotated, softmax

_LENGTHS = sorted({round(2 ** (step / 3)) for step in range(6, 52)})


def _windows(x: NDArray[Any]) -> Any:
    return sliding_window_view(x.reshape(1, 1, *x.shape), (3, 3), (2, 3))[:, :, ::2, ::2]


def _reversed(x: Any) -> Any:
    return np.arange(x.shape[1])[None, ::-1]


# Each takes a matrix and a row: ours, and then NumPy's.
OPERATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Any]]] = {
    "elementwise": (lambda x, row: elementwise.exp(x) * x + row, lambda x, row: np.exp(x) * x + row),
    "sin": (lambda x, _: mathematics.sin(x * 2.0**16), lambda x, _: np.sin(x * 2.0**16)),
    "gather": (lambda x, _: take_along_axis(x, _reversed(x)), lambda x, _: x[:, ::-1]),
    "sum": (lambda x, _: reductions.sum(x, 1), lambda x, _: x.sum(1)),
    "mean": (lambda x, _: reductions.mean(x, 0), lambda x, _: x.mean(0)),
    "max": (lambda x, _: reductions.max(x, 1), lambda x, _: x.max(1)),
    "var": (lambda x, _: statistics.var(x, 1), lambda x, _: x.var(1)),
    "argmin": (lambda x, _: statistics.argmin(x, 0), lambda x, _: x.argmin(0)),
    "cumsum": (lambda x, _: statistics.cumulative_sum(x, 1), lambda x, _: x.cumsum(1)),
    "rms_norm": (nn.rms_norm, normed),
    "layer_norm": (nn.layer_norm, lambda x, row: normed(x - x.mean(1, keepdims=True), row)),
    "softmax": (lambda x, _: nn.softmax(x), lambda x, _: softmax(x)),
    "log_softmax": (lambda x, _: nn.log_softmax(x), lambda x, _: np.log(softmax(x))),
    "argmax": (lambda x, _: nn.argmax(x), lambda x, _: x.argmax(1)),
    "topk": (lambda x, _: nn.topk(x, 2)[0], lambda x, _: np.sort(x)[:, :-3:-1]),
    "max_pool2d": (
        lambda x, _: nn.max_pool2d(x.reshape(1, 1, *x.shape), 3, 2),
        lambda x, _: _windows(x).max((-2, -1)),
    ),
    "avg_pool2d": (
        lambda x, _: nn.avg_pool2d(x.reshape(1, 1, *x.shape), 3, 2),
        lambda x, _: _windows(x).mean((-2, -1)),
    ),
    "rope": (
        lambda x, _: nn.Rope(100, device=x.device)(x.reshape(len(x), -1, 100)),
        lambda x, _: rotated(x.reshape(len(x), -1, 100), np.arange(len(x))),
    ),
}
# The others have the settings of one of these, or only one setting.
_SURVEYED = ("sum", "mean", "rms_norm", "argmax", "topk")


def general_cases(device: Device, row: str, full: bool) -> list[Case]:
    grid = sorted(product((5, 300, 20000), _LENGTHS), key=prod) if full or row in _SURVEYED else []
    sizes = (partial(_case, *size) for size in grid if prod(size) <= 1 << 23)
    return cover(device, [row], [_case(5, 5000, row)], sizes, full)


def _case(count: int, length: int, row: str) -> Case:
    def prepare(inputs: Inputs) -> Check:
        (x, values), (other, other_values) = inputs.normal(count, length, mean=1), inputs.normal(length)
        ours, numpys = OPERATIONS[row]
        return against(partial(ours, x, other), partial(numpys, values, other_values))

    return Case(row, "other", f"{count} rows of {length}", BOUNDS["exact"], prepare)
