"""Strided views of the buffers of a program, and cutting them so that each lies in one binding."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

from cera_wgpu.formats.storage import Layout, is_contiguous, strides_of
from cera_wgpu.formats.table import I32, Format
from cera_wgpu.kernels.operands import Operand


@dataclass(frozen=True)
class View:
    """Part of a tensor. Strides and the offset count what its layout's do, and a stride can be negative."""

    layout: Layout
    slots: tuple[int, ...]  # of the shards
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def format(self) -> Format:
        return self.layout.format

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def _shard(self) -> int:
        return bisect_right(self.layout.bounds, self.offset, 1, len(self.slots)) - 1

    @property
    def slot(self) -> int:
        """The shard that it starts in."""
        return self.slots[self._shard]

    @property
    def base(self) -> int:
        """Where it starts in that shard."""
        return self.offset - self.layout.bounds[self._shard]

    @property
    def contiguous(self) -> bool:
        """Whether it is in row-major order with no gaps. Its base need not be 0."""
        return is_contiguous(self.format, self.shape, self.strides)

    def strided(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "View":
        return replace(self, shape=shape, strides=strides)

    def reshaped(self, *shape: int) -> "View":
        """The same elements in another shape. The view must be contiguous."""
        return self.strided(shape, strides_of(self.format, shape))

    def slice(self, axis: int, start: int, stop: int) -> "View":
        shape = list(self.shape)
        shape[axis] = stop - start
        return replace(self, shape=tuple(shape), offset=self.offset + start * self.strides[axis])

    def swapped(self, a: int, b: int) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
        return self.strided(tuple(shape), tuple(strides))

    def permuted(self, *axes: int) -> "View":
        return self.strided(tuple(self.shape[i] for i in axes), tuple(self.strides[i] for i in axes))

    def without_last_axis(self) -> "View":
        """The first element of each row."""
        return self.strided(self.shape[:-1], self.strides[:-1])

    def with_axis(self, at: int, size: int = 1) -> "View":
        """The view with a new axis, along which it repeats."""
        at %= len(self.shape) + 1
        return self.strided(
            (*self.shape[:at], size, *self.shape[at:]), (*self.strides[:at], 0, *self.strides[at:])
        )

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides))
        return self.strided(shape, (0,) * (len(shape) - len(strides)) + strides)

    def split(self, axis: int, outer: int) -> "View":
        """The view with one axis split into two, the first of size `outer`."""
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        return self.strided(
            (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :]),
            (*self.strides[:axis], inner * stride, stride, *self.strides[axis + 1 :]),
        )

    @property
    def extent(self) -> tuple[int, int]:
        """The offsets of its lowest and its highest element."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides):
            low, high = low + (size - 1) * min(stride, 0), high + (size - 1) * max(stride, 0)
        return low, high

    def cut(self) -> tuple[int, int] | None:
        """Returns None if it lies in one shard, or else the axis and index at which to split it next."""
        if len(self.slots) == 1:
            return None
        first, last = self.layout.bounds[self._shard : self._shard + 2]
        low, high = self.extent
        below, above = low - first, last - 1 - high
        if min(below, above) >= 0 or not self.size:
            return None
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)]
        step, axis = max((abs(stride), axis) for axis, stride in enumerate(self.strides) if reaches[axis])
        ahead, behind = (above, below) if reaches[axis] > 0 else (below, above)
        return axis, 1 if behind < 0 else max((ahead + abs(reaches[axis])) // step + 1, 1)

    @property
    def aligned(self) -> bool:
        """Whether each row is made of aligned vectors of four elements."""
        steps = [stride for size, stride in zip(self.shape[:-1], self.strides) if size > 1]
        return self.strides[-1:] == (1,) and all(
            value % 4 == 0 for value in (self.base, self.shape[-1], *steps)
        )

    @property
    def operand(self) -> Operand:
        """How a kernel loads it along its last axis."""
        if self.format.quantized:
            return Operand("blocks", self.format)
        if self.strides[-1] != 1:
            return Operand("columns", self.format)
        return Operand("aligned" if self.aligned and not self.format.integral else "rows", self.format)


Views = dict[str, View]
"""Views of one shape, by the names of their bindings."""


def counter(shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> View:
    """A view with no buffer. When it is split with others, its offset tells where each piece starts."""
    return View(Layout(I32, shape, strides, (0, 0)), (-1,), shape, strides, offset)


def shape_of(views: Views) -> tuple[int, ...]:
    return next(iter(views.values())).shape


def split_at(views: Views, axis: int, at: int) -> list[Views]:
    ranges = (0, at), (at, shape_of(views)[axis])
    return [{name: view.slice(axis, *limits) for name, view in views.items()} for limits in ranges]


def pieces(views: Views) -> Iterator[Views]:
    """Splits all the views at the same places, until each part lies in one shard."""
    waiting = [views]
    while waiting:
        piece = waiting.pop()
        cuts = [cut for view in piece.values() if (cut := view.cut())]
        if cuts:
            waiting += reversed(split_at(piece, *min(cuts)))
        else:
            yield piece


def collapsed(views: Views, axes: int) -> Views:
    """Merges the first `axes` axes into as few as the strides allow, which may be none."""
    shape = shape_of(views)
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(shape[:axes]):
        if size == 1:
            continue
        strides = [view.strides[axis] for view in views.values()]
        if steps and steps[-1] == [stride * size for stride in strides]:
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(strides)
    return {
        name: view.strided((*sizes, *shape[axes:]), (*(step[i] for step in steps), *view.strides[axes:]))
        for i, (name, view) in enumerate(views.items())
    }


def addressing(views: Mapping[str, View], axes: int) -> dict[str, int]:
    """The parameters with which a kernel walks the first `axes` axes."""
    parameters = {}
    for name, view in views.items():
        parameters[f"{name}_base"] = view.base
        for axis in range(axes):
            parameters[f"size{axis}"] = view.shape[axis]
            parameters[f"{name}_stride{axis}"] = view.strides[axis]
    return parameters


def named_strides(views: Mapping[str, View], axes: str) -> dict[str, int]:
    """The strides of the views' last axes, as parameters that are named after the letters of `axes`."""
    return {
        f"{name}_{axis}_stride": stride
        for name, view in views.items()
        for axis, stride in zip(axes, view.strides[-len(axes) :])
    }
