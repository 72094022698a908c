"""NumPy's rules for indices, axes and shapes, applied to layouts."""

import operator
from math import prod
from types import EllipsisType
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.errors import FormatError, RowIndexError, ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.storage import MOST_AXES, Layout

Index: TypeAlias = SupportsIndex | slice | EllipsisType | None


def indexed(layout: Layout, key: Index | tuple[Index, ...]) -> Layout:
    """The view that basic indexing gives."""
    rank = len(layout.shape)
    shape: list[int] = []
    strides: list[int] = []
    offset, axis, block_axis = layout.offset, 0, 0
    for item in _expanded(key, layout.shape):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        size, stride = layout.shape[axis], layout.strides[axis]
        places = _places(item, axis, size)
        if layout.format.quantized and axis == rank + layout.block_axis:
            if places != range(size):
                raise FormatError(
                    f"a {layout.format} Tensor cannot be indexed along its blocks, which is axis {axis} of "
                    f"shape {layout.shape}; convert it with astype('f32') first"
                )
            block_axis = len(shape)
        if isinstance(places, range):
            shape.append(len(places))
            strides.append(stride * places.step if len(places) > 1 else 0)
        offset += stride * (places.start if isinstance(places, range) else places)
        axis += 1
    if len(shape) > MOST_AXES:
        raise RowIndexError(f"a tensor has at most {MOST_AXES} axes, and this index gives {len(shape)}")
    if layout.format.quantized:
        layout = layout._replace(block_axis=block_axis - len(shape))
    return layout.strided(tuple(shape), tuple(strides), offset)


def _expanded(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """Returns the index with `...` and the missing axes replaced by full slices."""
    items = list(key) if isinstance(key, tuple) else [key]
    dots = [i for i, item in enumerate(items) if item is ...]
    given = sum(item is not None for item in items) - len(dots)
    if len(dots) > 1:
        raise RowIndexError("an index can have only one '...'")
    if given > len(shape):
        raise RowIndexError(f"{given} indices are too many for shape {shape}")
    at = dots[0] if dots else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - given)
    return items


def _places(item: Any, axis: int, size: int) -> int | range:
    try:
        if isinstance(item, slice):
            return range(size)[item]
        if not isinstance(item, bool | np.bool_):
            return range(size)[operator.index(item)]
    except IndexError:
        raise RowIndexError(f"index {item} is out of range for axis {axis}, of size {size}") from None
    except ValueError:
        raise ShapeError("the step of a slice cannot be 0") from None
    except TypeError:
        pass
    raise FormatError(
        f"a Tensor is indexed with integers, slices of integers, None and ..., got {item!r:.60}; "
        "take and take_along_axis take arrays of indices, and where takes a mask"
    )


def axes_of(axes: Any, rank: int) -> tuple[int, ...]:
    """Checks one axis or several, and returns them as a tuple with no negative numbers."""
    try:
        given = host.sizes(axes)
    except ShapeError:
        raise ShapeError(f"an axis is an integer, got {axes!r}") from None
    if outside := [axis for axis in given if not -rank <= axis < rank]:
        raise RowIndexError(f"axis {outside[0]} is out of range for a Tensor of {rank} axes")
    result = tuple(axis % rank for axis in given)
    if len(set(result)) < len(result):
        raise ShapeError(f"an axis is repeated in {axes}")
    return result


def axis_of(axis: Any, rank: int) -> int:
    if type(axis) is int and -rank <= axis < rank:
        return axis % rank
    if not hasattr(axis, "__index__"):
        raise ShapeError(f"an axis is an integer, got {axis!r}")
    return axes_of(axis, rank)[0]


def resolved(shape: tuple[int, ...], given: Any) -> tuple[int, ...]:
    """Returns the shape that `reshape` was given, with -1 replaced by its size."""
    sizes = host.sizes(given)
    count, known = prod(shape), prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0:
        sizes = tuple(count // known if size == -1 else size for size in sizes)
    if prod(sizes) != count or min(sizes, default=0) < 0:
        raise ShapeError(f"cannot reshape {shape} to {given}")
    return sizes


def reshaped(layout: Layout, shape: tuple[int, ...]) -> Layout | None:
    """The same elements in another shape, or None if no strides describe that."""
    if layout.contiguous:
        return layout.reshaped(shape)
    blocks = int(layout.format.quantized)
    old = [axis for axis in list(zip(layout.shape, layout.strides))[: -blocks or None] if axis[0] > 1]
    strides, left, step = [0] * blocks, 1, 0  # `left` elements lie `step` apart
    for size in reversed(shape[: -blocks or None]):
        while left % size:
            more, stride = old.pop()
            if left > 1 and stride != left * step:
                return None
            left, step = left * more, step if left > 1 else stride
        strides.append(step if size > 1 else 0)
        left, step = left // size, step * size
    return layout.strided(shape, tuple(reversed(strides)), layout.offset)


def viewed(stored: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """The layout's view of a host copy of its storage: a vector, or a matrix if the format is quantized."""
    shape, strides = list(layout.shape), [stride * stored.strides[0] for stride in layout.strides]
    if layout.format.quantized:
        shape[layout.block_axis], strides[layout.block_axis] = stored.shape[1], stored.itemsize
    if 0 in shape:
        return np.empty(shape, stored.dtype)
    values = np.ndarray(shape, stored.dtype, stored, layout.offset * stored.strides[0], strides)
    return values.copy() if min(strides, default=0) < 0 else values  # PyTorch takes no negative strides
