"""Resizing signals, images and volumes, by PyTorch's rules."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.storage import check_shape
from cera_wgpu.formats.table import F32
from cera_wgpu.ops import checks, fusion
from cera_wgpu.ops.manipulation import tensor_of
from cera_wgpu.ops.mathematics import add, multiply
from cera_wgpu.ops.take import take
from cera_wgpu.tensor import Operand, Tensor

MODES = {"nearest": None, "nearest-exact": None, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
"""The number of axes that each resizes, if it is fixed."""

CUBIC = -0.75  # the slope of the cubic filter at a distance of 1


def interpolate(
    x: Operand,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Returns x of shape (N, C, ...) with its other axes resized to `size`, or by `scale_factor`."""
    if mode not in MODES:
        raise FormatError(f"unknown mode {mode!r}; the modes are {', '.join(MODES)}")
    if align_corners and not MODES[mode]:
        raise FormatError(f"align_corners does not apply to mode {mode!r}")
    x = tensor_of(checks.dense("interpolate", x))
    old = x.shape[2:]
    if not old or 0 in old or MODES[mode] not in (None, len(old)):
        raise ShapeError(
            f"mode {mode!r} needs a batch, channels and {MODES[mode] or 'one or'} more axes that are not "
            f"empty, got shape {x.shape}"
        )
    if (size is None) == (scale_factor is None):
        raise ShapeError("interpolate needs either size or scale_factor")
    given = np.ravel(host.numbers(scale_factor) if size is None else host.sizes(size))
    new = (
        np.floor(given * old if size is None else given * np.ones(len(old)))
        if given.size in (1, len(old))
        else None
    )
    if new is None or not np.all((new >= 1) & (new < np.inf)):
        raise ShapeError(f"cannot resize shape {x.shape} with size={size} and scale_factor={scale_factor}")
    check_shape(F32, (*x.shape[:2], *map(int, new)))
    steps = np.broadcast_to(1 / given if size is None else old / new, len(old)).astype(np.float32)
    x = x.astype("f32") if MODES[mode] or not x.layout.format.integral else x
    for axis in reversed(range(len(old))):
        if new[axis] != old[axis] or (steps[axis] != 1 and "linear" not in mode):
            x = _resized(
                x, axis + 2, np.arange(new[axis], dtype=np.float32), steps[axis], mode, align_corners
            )
    return x


@fusion.fused
def _resized(
    x: Tensor, axis: int, places: NDArray[Any], step: np.float32, mode: str, align_corners: bool | None
) -> Tensor:
    """Positions are worked out in f32, as PyTorch does, so that the same neighbours are chosen."""
    last = x.shape[axis] - 1

    def at(positions: NDArray[Any]) -> Tensor:
        return take(x, positions.astype(np.int64).clip(0, last), axis=axis)

    if not MODES[mode]:
        return at((places + 0.5 * (mode == "nearest-exact")) * step)
    if align_corners:
        positions = places * np.float32(last / max(len(places) - 1, 1))
    else:
        positions = ((places + 0.5) * np.float64(step) - 0.5).astype(np.float32)
    if mode != "bicubic":
        positions = positions.clip(0)
    before = np.floor(positions)
    t = (positions - before).reshape(-1, *[1] * (x.ndim - 1 - axis))
    if mode != "bicubic":
        weights = {0: 1 - t, 1: t}
    else:
        weights = {i: ((CUBIC + 2) * d - (CUBIC + 3)) * d * d + 1 for i, d in ((0, t), (1, 1 - t))}
        weights |= {i: CUBIC * (((d - 5) * d + 8) * d - 4) for i, d in ((-1, 1 + t), (2, 2 - t))}
    return reduce(add, (multiply(at(before + i), weight) for i, weight in weights.items()))
