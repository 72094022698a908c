"""Quantizers of Q4_K, Q5_K and Q6_K, which minimize the squared error.

A block of 256 weights is made of groups, and a group's scale is a small integer times the block's f16 factor.
First each group gets the best real scale of a few least-squares fits. Then the integers on either side of it
are tried, because the nearer one is often not the better once the weights are rounded again.

Groups are columns here, so that a sum over one adds whole rows, which NumPy does much faster.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats.layout import Bytes

Floats: TypeAlias = NDArray[np.floating[Any]]
Trial: TypeAlias = tuple[Floats, ...]  # for each group a loss, and then the parameters that give it

STRETCHES = (0.0, -1.0, -0.5, 0.5, 1.0)
"""How many steps past the last code a fit puts a group's extreme value."""

END_STRETCHES = (*product((0.0, -0.4, 0.4), repeat=2), (0.0, -1.0))
"""The same for its least and its greatest value. The last pair is exact on weights that are -1, 0 or 1."""


def q4_k(values: Floats) -> Bytes:
    header, codes = _with_minimums(values, 15)
    return np.hstack([header, packed(codes, 4, 32)])


def q5_k(values: Floats) -> Bytes:
    header, codes = _with_minimums(values, 31)
    return np.hstack([header, packed(codes >> 4, 1, 32), packed(codes & 15, 4, 32)])


def q6_k(values: Floats) -> Bytes:
    x = values.reshape(-1, 16).T.copy()
    (scale,) = _best(_scale_fits(x))
    d = _factor(_extreme(scale.reshape(-1, 16).T), -128)
    unit = d.astype(np.float32).repeat(16)
    (steps,) = _best((_loss(x, unit * s, -32, 31), s) for s in _integers_around(scale, unit, -128, 127))
    q = _rounded(x, unit * steps, -32, 31)
    # With every integer settled, d is a least-squares fit too.
    along, squares = (v.reshape(-1, 16).sum(axis=1) for v in (_dot(x, q) * steps, _dot(q, q) * steps**2))
    d = np.where(squares > 0, along / squares, d).astype(np.float16)
    codes = _rows(q + 32)
    scales = steps.astype(np.int8).view(np.uint8).reshape(-1, 16)
    return np.hstack([packed(codes & 15, 4, 64), packed(codes >> 4, 2, 32), scales, as_bytes(d)])


def _with_minimums(values: Floats, top: int) -> tuple[Bytes, Bytes]:
    """The 16-byte header and the codes of blocks whose weights are d * scale * code - dmin * minimum."""
    x = values.reshape(-1, 32).T.copy()
    scale, minimum = _best(_line_fits(x, top))
    d, dmin = (_factor(v.reshape(-1, 8).max(axis=1), 63) for v in (scale, minimum))
    unit, min_unit = (v.astype(np.float32).repeat(8) for v in (d, dmin))
    pairs = product(_integers_around(scale, unit, 0, 63), _integers_around(minimum, min_unit, 0, 63))
    steps, min_steps = _best((_loss(x + min_unit * m, unit * s, 0, top), s, m) for s, m in pairs)
    codes = _rows(_rounded(x + min_unit * min_steps, unit * steps, 0, top))
    # The last four groups have their low nibbles at the end, and their top bits above the first four's.
    fields = np.stack([steps.reshape(-1, 8), min_steps.reshape(-1, 8)], axis=1).astype(np.uint8)
    early, late = fields[..., :4].reshape(-1, 8), fields[..., 4:].reshape(-1, 8)
    header = as_bytes(d), as_bytes(dmin), as_bytes(early | late >> 4 << 6), packed(late & 15, 4, 4)
    return np.hstack(header), codes


def _scale_fits(x: Floats) -> Iterator[Trial]:
    """Fits of x = scale * q. The extreme value takes the negative side, which has one code more."""
    extreme = _extreme(x)
    yield np.full_like(extreme, np.inf), extreme / -32
    for stretch in STRETCHES:
        q = _rounded(x, extreme / -(32 + stretch), -32, 31)
        along = _dot(x, q)
        scale = along * _reciprocal(_dot(q, q))
        # Fits that differ only by rounding go to the plain one, so that like groups get like scales.
        yield -scale * along * (1 if stretch else 1 + 2**-20), scale


def _line_fits(x: Floats, top: int) -> Iterator[Trial]:
    """Fits of x = scale * q - minimum, where the minimum cannot be negative."""
    count, mean, low = len(x), x.mean(axis=0), np.minimum(x.min(axis=0), 0)
    span, centred = x.max(axis=0) - low, x - mean
    yield np.full_like(span, np.inf), span / top, -low
    for below, above in END_STRETCHES:
        step = span / (top + below + above)
        q = _rounded(x - (low + below * step), step, 0, top)
        total, squares, along = q.sum(axis=0), _dot(q, q), _dot(centred, q)
        spread = squares - total * total / count
        scale = along * _reciprocal(spread)
        through_zero = (along + mean * total) * _reciprocal(squares)
        scale = np.where(scale * total >= mean * count, scale, through_zero)
        minimum = np.maximum(scale * total / count - mean, 0)
        bias = scale * total / count - minimum - mean
        yield scale * (scale * spread - 2 * along) + count * bias * bias, scale, minimum


def _best(trials: Iterable[Trial]) -> list[Floats]:
    """Each group's parameters of least loss. Values so large that no loss is a number keep the first."""
    losses, *parameters = (np.stack(column) for column in zip(*trials))
    choice = np.where(np.isfinite(losses), losses, np.inf).argmin(axis=0)
    return [options[choice, np.arange(len(choice))] for options in parameters]


def _factor(extreme: Floats, last: int) -> NDArray[np.float16]:
    """The f16 of which `extreme` is `last` times. A subnormal is coarse, and must not fall short."""
    exact = extreme / last
    d = exact.astype(np.float16)
    short = np.abs(d.astype(np.float32)) * (abs(last) + 0.5) < np.abs(extreme)
    return (d.view(np.uint16) + short).view(np.float16)


def _integers_around(value: Floats, unit: Floats, low: int, high: int) -> list[Floats]:
    below = np.floor(value * _reciprocal(unit))
    return [below.clip(low, high), (below + 1).clip(low, high)]


def _rounded(x: Floats, scale: Floats, low: int, high: int) -> Floats:
    q = x * _reciprocal(scale)
    np.rint(q, out=q).clip(low, high, out=q)
    return q


def _loss(x: Floats, scale: Floats, low: int, high: int) -> Floats:
    error = _rounded(x, scale, low, high)
    error *= scale
    error -= x
    return _dot(error, error)


def _extreme(x: Floats) -> Floats:
    """Each column's value of greatest magnitude."""
    low, high = x.min(axis=0), x.max(axis=0)
    extreme: Floats = np.where(high >= -low, high, low)
    return extreme


def _reciprocal(x: Floats) -> Floats:
    inverse: Floats = np.where(np.abs(x) > 1e-30, 1 / x, np.float32(0))
    return inverse


def _dot(a: Floats, b: Floats) -> Floats:
    sums: Floats = np.einsum("ij,ij->j", a, b)
    return sums


def _rows(codes: Floats) -> Bytes:
    return codes.astype(np.uint8).T.reshape(-1, 256)


def as_bytes(field: NDArray[Any]) -> Bytes:
    """A field of each block as columns of bytes."""
    return field.reshape(len(field), -1).view(np.uint8)


def packed(fields: NDArray[np.integer[Any]], bits: int, span: int) -> Bytes:
    """Each row's fields of `bits` bits in bytes, with a span as in `Plane`."""
    slots = fields.reshape(len(fields), -1, 8 // bits, span)
    data = slots[:, :, 0].astype(np.uint8)
    for slot in range(1, 8 // bits):
        data |= slots[:, :, slot] << bits * slot
    return data.reshape(len(fields), -1)
