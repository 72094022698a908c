"""A tensor's layout: its strides, and its shards, which are buffers that each fit one binding."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.layout import TILE_ROWS, header, tile_bytes
from cera_wgpu.formats.table import Format

LARGEST = 2**31 - 1
"""The most elements of a plain tensor; the most rows, and the longest row, of a quantized one."""

MOST_AXES = 64  # NumPy's


class Layout(NamedTuple):
    """A view of a storage. Strides, bounds and the offset count elements, or rows if the format is quantized.

    A stride can be negative. A Tensor's view holds no element twice.
    """

    format: Format
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    bounds: tuple[int, ...]  # where each shard starts, and where the last one ends
    offset: int = 0
    block_axis: int = -1  # counted from the end: the axis along which a quantized format's blocks run
    from_host: bool = False  # an array argument of a compiled function, whose integers count as f32

    @property
    def contiguous(self) -> bool:
        """Whether it is in row-major order with no gaps. It can start anywhere."""
        return self.block_axis == -1 and is_contiguous(self.format, self.shape, self.strides)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The whole storage, as a vector or as a matrix of quantized rows."""
        return (self.bounds[-1], self.shape[self.block_axis]) if self.format.quantized else self.bounds[-1:]

    @property
    def whole(self) -> bool:
        """Whether it shows all of its storage, in any order."""
        return prod(self.shape) == prod(self.stored_shape)

    @property
    def blocks_last(self) -> tuple[int, ...]:
        """The order of axes that exchanges that of the blocks with the last. It is its own inverse."""
        axes = list(range(len(self.shape)))
        if self.block_axis != -1:
            axes[self.block_axis], axes[-1] = axes[-1], axes[self.block_axis]
        return tuple(axes)

    def strided(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> "Layout":
        """Another view of the storage. Contiguous views of one shape get the same strides, to share plans."""
        if self.block_axis == -1 and is_contiguous(self.format, shape, strides):
            strides = strides_of(self.format, shape)
        return self._replace(shape=shape, strides=strides, offset=offset if prod(shape) else 0)

    def permuted(self, axes: tuple[int, ...]) -> "Layout":
        rank = len(self.shape)
        axes = tuple(axis % rank for axis in axes)
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        block_axis = axes.index(self.block_axis % rank) - rank if self.format.quantized else -1
        return self._replace(block_axis=block_axis).strided(shape, strides, self.offset)

    def reshaped(self, shape: tuple[int, ...]) -> "Layout":
        """A contiguous view in another shape."""
        return self._replace(shape=shape, strides=strides_of(self.format, shape))

    def shard_bytes(self) -> list[int]:
        counts = [stop - start for start, stop in zip(self.bounds, self.bounds[1:])]
        if not self.format.quantized:
            return [count * self.format.block_bytes for count in counts]
        tile = tile_bytes(self.format, self.stored_shape[-1])
        return [len(header(self.format)) + -(-count // TILE_ROWS) * tile for count in counts]


def check_shape(format: Format, shape: tuple[int, ...]) -> None:
    """Refuses a shape that the format cannot have, or that kernels or NumPy cannot index."""
    format.nbytes(shape)
    if len(shape) > MOST_AXES:
        raise LimitError(f"a tensor has at most {MOST_AXES} axes, got {len(shape)}")
    counted = shape[:-1] if format.quantized else shape
    if max((prod(counted), *shape)) > LARGEST or prod(filter(None, shape)) >= 2**61:
        raise LimitError(
            f"a {format} tensor of shape {shape} is past the {LARGEST} that 32-bit indices reach"
        )


@lru_cache(1024)
def strides_of(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    counted = shape[:-1] if format.quantized else shape
    return tuple(prod(counted[axis + 1 :]) for axis in range(len(counted))) + (0,) * format.quantized


def is_contiguous(format: Format, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = strides_of(format, shape)
    return (
        strides == expected
        or 0 in shape
        or all(n == 1 or a == b for n, a, b in zip(shape, strides, expected))
    )


@lru_cache(1024)  # every call with a NumPy operand asks
def lay_out(format: Format, shape: tuple[int, ...], binding_bytes: int) -> Layout:
    """Returns a contiguous layout. Each shard holds whole tiles of rows, or whole trailing axes."""
    check_shape(format, shape)
    total = prod(shape[:-1] if format.quantized else shape)
    if format.quantized:
        tile = tile_bytes(format, shape[-1])
        step = (binding_bytes - len(header(format))) // tile * TILE_ROWS if tile else LARGEST
        if step <= 0:
            raise LimitError(
                f"{TILE_ROWS} rows of {shape[-1]} {format} weights take {tile} bytes, "
                f"and one binding of this device holds {binding_bytes}"
            )
    else:
        room = binding_bytes // format.block_bytes
        unit = next(size for axis in range(len(shape) + 1) if (size := prod(shape[axis:])) <= room) or 1
        step = room // unit * unit
    bounds = (*range(0, total or 1, step), total)
    return Layout(format, shape, strides_of(format, shape), bounds)
