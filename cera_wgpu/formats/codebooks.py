"""The codebooks of the IQ and FP4 formats, taken from `gguf` and packed as the templates read them.

Each is an array of (entries, words an entry).
"""

from functools import cache, partial

import numpy as np
from gguf import quants
from numpy.typing import NDArray


def _points(name: str) -> NDArray[np.int8]:
    kind = getattr(quants, name)
    kind.init_grid()
    points: NDArray[np.int8] = kind.grid.reshape(kind.grid_shape).astype(np.int8)
    return points


@cache
def _grid(name: str) -> NDArray[np.uint32]:
    """A byte a coordinate."""
    return _points(name).view(np.uint32)


@cache
def iq1() -> NDArray[np.uint32]:
    """Coordinates plus one: the first four in a word's low nibbles, the others in its high ones."""
    words = (_points("IQ1_S") + 1).view(np.uint32)
    return (words[:, :1] | words[:, 1:] << 4).astype(np.uint32)


@cache
def _pairs(name: str) -> NDArray[np.uint32]:
    """For each byte, the values of its two nibbles, which halves the look-ups."""
    values = np.array(getattr(quants, name).kvalues, np.int8).view(np.uint8).astype(np.uint32)
    return (values[None, :] | values[:, None] << 8).astype(np.uint32).reshape(256, 1)


iq2_xxs = partial(_grid, "IQ2_XXS")
iq2_xs = partial(_grid, "IQ2_XS")
iq2_s = partial(_grid, "IQ2_S")
iq3_xxs = partial(_grid, "IQ3_XXS")
iq3_s = partial(_grid, "IQ3_S")
iq4 = partial(_pairs, "IQ4_NL")
fp4 = partial(_pairs, "MXFP4")
