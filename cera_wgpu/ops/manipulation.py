"""The array API standard's ways to rearrange a Tensor, and `split`. Each gives a view where it can."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import prod
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats import host, indexing
from cera_wgpu.formats.indexing import axes_of, axis_of
from cera_wgpu.formats.storage import lay_out
from cera_wgpu.kernels.functions import version
from cera_wgpu.ops import checks, fusion
from cera_wgpu.ops.copies import concat, joined, packed
from cera_wgpu.ops.launch import device_of
from cera_wgpu.ops.take import take
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Operand, Tensor, array

Integers: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def tensor_of(x: Operand, device: Device | None = None) -> Tensor:
    """Returns a Tensor as it is, and uploads anything else."""
    return x if isinstance(x, Tensor) else array(x, device=device)


def along(x: Tensor, axis: int, index: int | slice) -> Tensor:
    """Returns x indexed on one axis."""
    return x[(*[slice(None)] * axis, index)]


def reshape(x: Operand, /, shape: Integers, *, copy: bool | None = None) -> Tensor:
    """Returns a view if strides allow, and else a copy. With `copy=True` it keeps nothing else alive."""
    x = tensor_of(x)
    sizes = indexing.resolved(x.shape, shape)
    if copy is False and not indexing.reshaped(x.layout, sizes):
        raise ShapeError(f"this view of shape {x.shape} cannot become {sizes} without a copy")
    return (packed(x) if copy else x).reshape(sizes)


def permute_dims(x: Operand, /, axes: Sequence[SupportsIndex]) -> Tensor:
    """Returns a view with the axes in this order."""
    return tensor_of(x).transpose(axes)


def matrix_transpose(x: Operand, /) -> Tensor:
    """Returns a view with the last two axes exchanged."""
    return tensor_of(x).mT


def moveaxis(x: Operand, source: Integers, destination: Integers) -> Tensor:
    """Returns a view with some axes moved to new places. The others keep their order."""
    x = tensor_of(x)
    sources, places = axes_of(source, x.ndim), axes_of(destination, x.ndim)
    if len(sources) != len(places):
        raise ShapeError(f"moveaxis needs a destination for each source, got {source} and {destination}")
    moved, others = dict(zip(places, sources)), (axis for axis in range(x.ndim) if axis not in sources)
    return x.transpose([moved[place] if place in moved else next(others) for place in range(x.ndim)])


def expand_dims(x: Operand, /, axis: Integers = 0) -> Tensor:
    """Returns a view with new axes of size 1 at these places."""
    x = tensor_of(x)
    rank = x.ndim + len(host.sizes(axis))
    axes = axes_of(axis, rank)
    return x[tuple(None if place in axes else slice(None) for place in range(rank))]


def squeeze(x: Operand, /, axis: Integers | None = None) -> Tensor:
    """Returns a view without these axes of size 1, or without all of them."""
    x = tensor_of(x)
    single = [place for place, size in enumerate(x.shape) if size == 1]
    axes = single if axis is None else axes_of(axis, x.ndim)
    if set(axes) - set(single):
        raise ShapeError(f"squeeze removes only axes of size 1, got axis {axis} of shape {x.shape}")
    return x[tuple(0 if place in axes else slice(None) for place in range(x.ndim))]


def flip(x: Operand, /, axis: Integers | None = None) -> Tensor:
    """Returns a view that is reversed along some axes, or along all."""
    x = tensor_of(x)
    axes = range(x.ndim) if axis is None else axes_of(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if place in axes else 1) for place in range(x.ndim))]


def unstack(x: Operand, /, *, axis: SupportsIndex = 0) -> tuple[Tensor, ...]:
    """Returns a view for each index along an axis."""
    return tuple(moveaxis(x, axis, 0))


def split(x: Operand, indices_or_sections: Integers, axis: SupportsIndex = 0) -> list[Tensor]:
    """Returns views, as NumPy does: so many equal parts, or the parts between these indices."""
    x, cuts = tensor_of(x), host.sizes(indices_or_sections)
    size = x.shape[place := axis_of(axis, x.ndim)]
    if not host.numbers(indices_or_sections).shape:
        if cuts[0] < 1 or size % cuts[0]:
            raise ShapeError(f"axis {axis} of shape {x.shape} does not split into {cuts[0]} equal parts")
        cuts = tuple(size // cuts[0] * i for i in range(1, cuts[0]))
    return [along(x, place, slice(*limits)) for limits in pairwise((0, *cuts, size))]


def stack(arrays: Iterable[Operand], /, axis: SupportsIndex = 0) -> Tensor:
    """Returns operands of one shape, joined along a new axis."""
    values = [checks.dense("stack", operand) for operand in arrays]
    if len({value.shape for value in values}) != 1:
        raise ShapeError(f"stack needs one operand or more of one shape, got {[v.shape for v in values]}")
    place = axis_of(axis, values[0].ndim + 1)
    index: Any = (*[slice(None)] * place, None)
    return concat([value[index] for value in values], place)


def roll(x: Operand, /, shift: Integers, axis: Integers | None = None) -> Tensor:
    """Returns x shifted along some axes, or as one vector. What leaves at one end enters at the other."""
    x = tensor_of(checks.dense("roll", x))
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = host.sizes(shift), host.sizes(axis)
    (count,) = checks.broadcast("the counts of shifts and axes", (len(shifts),), (len(axes),))
    for i in range(count):
        place = axis_of(axes[i % len(axes)], x.ndim)
        if cut := x.size and -shifts[i % len(shifts)] % x.shape[place]:
            x = joined(
                [along(x, place, slice(cut, None)), along(x, place, slice(cut))], place, x.layout.format
            )
    return x


def broadcast_shapes(*shapes: Integers) -> tuple[int, ...]:
    """Returns the shape that these broadcast to."""
    return checks.broadcast("the shapes", (), *map(checks.shape, shapes))


def broadcast_to(x: Operand, /, shape: Integers) -> Tensor:
    """Returns x repeated to fill a shape. This is a copy, unless `compile` fuses it with what follows."""
    x, shape = tensor_of(checks.dense("broadcast_to", x)), checks.shape(shape)
    if len(shape) < x.ndim or any(old not in (1, new) for old, new in zip(x.shape[::-1], shape[::-1])):
        raise ShapeError(f"shape {x.shape} does not broadcast to {shape}")
    if prod(shape) == x.size != 0:
        return x if shape == x.shape else x.reshape(shape)
    layout = lay_out(x.layout.format, shape, x.device.profile.binding_bytes)
    if fusion.fuses.get() and x.dtype in ("f32", "i32", "bool") and not x.layout.from_host:
        return fusion.call(x.device, layout, version("positive", x.dtype), [x])
    strides = (0,) * (len(shape) - x.ndim) + tuple(s * (n > 1) for n, s in zip(x.shape, x.layout.strides))
    return packed(x.viewed_as(x.layout.strided(shape, strides, x.layout.offset)))


def broadcast_arrays(*arrays: Operand) -> list[Tensor]:
    """Returns each operand broadcast to the shape of them all."""
    tensors = [tensor_of(operand, device_of(arrays)) for operand in arrays]
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return [broadcast_to(tensor, shape) for tensor in tensors]


def tile(x: Operand, repetitions: Integers, /) -> Tensor:
    """Returns x repeated as a whole, so many times along each axis."""
    x, counts = tensor_of(checks.dense("tile", x)), checks.shape(repetitions)
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, (1,) * (len(counts) - x.ndim) + x.shape))
    spread = x.reshape([size for _, own in pairs for size in (1, own)])
    return broadcast_to(spread, [size for pair in pairs for size in pair]).reshape(list(map(prod, pairs)))


def repeat(x: Operand, repeats: Integers, /, axis: SupportsIndex | None = None) -> Tensor:
    """Returns each element repeated along an axis, or along x as one vector. Each may have its own count."""
    x = tensor_of(checks.dense("repeat", x))
    if isinstance(repeats, Tensor):
        raise FormatError("counts in a Tensor would make the shape depend on the data; pass them as a list")
    x, place = (x.reshape(-1), 0) if axis is None else (x, axis_of(axis, x.ndim))
    counts, (size, *after) = checks.shape(repeats), x.shape[place:]
    if len(counts) == 1:
        spread = broadcast_to(expand_dims(x, place + 1), (*x.shape[: place + 1], *counts, *after))
        return spread.reshape(*x.shape[:place], size * counts[0], *after)
    if len(counts) != size:
        raise ShapeError(f"repeat needs one count or {size}, got {len(counts)}")
    return take(x, np.repeat(np.arange(size), counts), axis=place).astype(x.dtype)
