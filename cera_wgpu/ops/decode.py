"""Reading back a Tensor whose format NumPy lacks."""

from math import prod

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats import host
from cera_wgpu.formats.transfer import check_readable
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.take import take
from cera_wgpu.planning.elementwise import as_f32
from cera_wgpu.tensor import Tensor

PIECE = 8 << 20  # weights that are floats on the device at one time


@host.memory()
def decoded(tensor: Tensor) -> NDArray[np.float32]:
    """The values of a contiguous Tensor, decoded by the same code that the products use."""
    check_readable(tensor.device._executor, tensor._shards)
    if not tensor._layout.format.quantized:
        floats: Tensor = launch(as_f32, (tensor,))
        return floats.numpy()
    rows, k = prod(tensor.shape[:-1]), tensor.shape[-1]
    values, matrix = np.empty((rows, k), np.float32), tensor.reshape(rows, k)
    step = max(PIECE // max(k, 1), 1)
    for start in range(0, rows if k else 0, step):
        values[start : start + step] = take(matrix, np.arange(start, min(start + step, rows))).numpy()
    return values
