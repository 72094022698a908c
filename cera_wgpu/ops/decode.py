"""Reading back a Tensor whose format NumPy lacks."""

from math import prod

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats import host
from cera_wgpu.formats.storage import lay_out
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
    values, step = np.empty((rows, k), np.float32), max(PIECE // max(k, 1), 1)
    device, layout = tensor.device, tensor._layout
    # Shard by shard, since `take` looks for each row in every shard.
    for shard, part in zip(tensor._shards, np.split(values, layout.bounds[1:-1])):
        matrix = Tensor(
            device, lay_out(layout.format, part.shape, device._capabilities.binding_bytes), (shard,)
        )
        for start in range(0, len(part) if k else 0, step):
            part[start : start + step] = take(matrix, np.arange(start, min(start + step, len(part)))).numpy()
    return values
