"""Where images lie in a sequence, and which positions their tokens have."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Tile(NamedTuple):
    """An image, or a part of one, that a tower encodes at once. It becomes a grid of tokens."""

    pixels: NDArray[np.uint8]  # (height, width, 3)
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class Image(NamedTuple):
    """A tile's tokens in a sequence."""

    start: int
    stop: int
    tile: Tile
    key: int  # stands for its tokens in the cache: a negative digest of the pixels, which no id equals
    shift: int = 0  # the positions of later tokens, less their indexes. Only M-RoPE has one.


def shift_at(images: Sequence[Image], index: int) -> int:
    """Returns the position of a token of text, less its index."""
    return next((image.shift for image in reversed(images) if image.stop <= index), 0)


def overlaps(images: Sequence[Image], start: int, stop: int) -> Iterator[tuple[Image, range]]:
    """Yields the images that have some of a sequence's tokens from `start` to `stop`, and their indexes."""
    for image in images:
        if shared := range(max(start, image.start), min(stop, image.stop)):
            yield image, shared


def places(images: Sequence[Image], start: int, stop: int) -> NDArray[np.int32]:
    """Returns four numbers for each of some tokens: M-RoPE's time, row and column, and an end.

    The end is the index after the token's image, or after a token of text itself.
    """
    indexes = np.arange(start, stop, dtype=np.int32)
    result = np.stack([indexes + shift_at(images, start)] * 3 + [indexes + 1], axis=1)
    for image, shared in overlaps(images, start, stop):
        own, after = slice(shared.start - start, shared.stop - start), slice(shared.stop - start, None)
        result[own] = [image.start + shift_at(images, image.start)] * 3 + [image.stop]
        result[own, 1:3] += np.stack(np.divmod(indexes[own] - image.start, image.tile.columns), axis=1)
        result[after, :3] = indexes[after, None] + image.shift
    return result
