"""How a tensor lies in its shards: buffers that each fit one binding."""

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
    """Strides and bounds count elements, or rows if the format is quantized.

    The axes are a permutation of those of a contiguous tensor.
    """

    format: Format
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    bounds: tuple[int, ...]  # where each shard starts, and where the last one ends
    order: tuple[int, ...]  # each axis's place in the contiguous tensor
    from_host: bool = False  # stands for an array, whose integers count as floats

    @property
    def contiguous(self) -> bool:
        places = [place for place, size in zip(self.order, self.shape) if size != 1]
        return places == sorted(places)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in sorted(zip(self.order, self.shape)))

    def permuted(self, axes: tuple[int, ...]) -> "Layout":
        shape, strides, order = (
            tuple(v[axis] for axis in axes) for v in (self.shape, self.strides, self.order)
        )
        return self._replace(shape=shape, strides=strides, order=order)

    def reshaped(self, shape: tuple[int, ...]) -> "Layout":
        """The stored elements in another shape."""
        return self._replace(
            shape=shape, strides=strides_of(self.format, shape), order=tuple(range(len(shape)))
        )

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


def strides_of(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
    counted = shape[:-1] if format.quantized else shape
    return tuple(prod(counted[axis + 1 :]) for axis in range(len(counted))) + (0,) * format.quantized


@lru_cache(1024)  # every call with a NumPy operand asks
def lay_out(format: Format, shape: tuple[int, ...], binding_bytes: int) -> Layout:
    """A contiguous tensor. Shards hold whole tiles of rows, or as many whole trailing axes as they can."""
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
    return Layout(format, shape, strides_of(format, shape), bounds, tuple(range(len(shape))))
