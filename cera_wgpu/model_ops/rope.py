"""The table of rotations that the RoPE kernels read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import array

POSITIONS = 1 << 24


class Rotation:
    """Rotates pair i of a head's first `size` elements by position * frequencies[i], times `magnitude`.

    `frequencies` can have several rows. Row r is for the positions from r * POSITIONS on, which it counts
    from 0 again. templates/attention/turn.wgsl describes the table.
    """

    sections: tuple[int, ...] = ()  # of M-RoPE: how many pairs follow an image's time, row and column

    def __init__(
        self, frequencies: NDArray[Any], pairing: str, device: Device | None, magnitude: float = 1.0
    ) -> None:
        steps = np.outer([1, 1 << 8, 1 << 16], np.arange(256)).reshape(-1, 1)
        angles = steps * np.atleast_2d(frequencies)[:, None, :]
        table = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        table[:, :256] *= magnitude
        self.turns = array(table.reshape(-1, *table.shape[2:]), device=device)
        self.size, self.pairing = 2 * frequencies.shape[-1], pairing


def base_frequencies(size: int, base: float) -> NDArray[Any]:
    """Returns the angle by which each pair turns from one position to the next, before any scaling."""
    return np.asarray(base ** -(np.arange(0, size, 2) / size))


def llama3_divisors(frequencies: NDArray[Any], factor: float, low: float, high: float, context: float) -> Any:
    """Pairs that turn under `low` times in the context are slowed by the factor, and none above `high`."""
    kept = np.interp(context * frequencies / (2 * np.pi), [low, high], [0, 1])
    return 1 / (kept + (1 - kept) / factor)
