"""Reading a Tensor back, as values or as GGML's bytes. Only what its view shows leaves the device."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.formats import host, transfer
from cera_wgpu.formats.indexing import viewed
from cera_wgpu.formats.table import BOOL
from cera_wgpu.ops.copies import packed
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.take import dequantized
from cera_wgpu.planning.elementwise import as_f32
from cera_wgpu.tensor import Tensor

DECODED_AT_ONCE = 8 << 20  # weights that are floats on the device at one time


@host.memory()
def values_of(tensor: Tensor) -> NDArray[Any]:
    format = tensor.layout.format
    if format is BOOL:
        return _downloaded(tensor, np.int32).astype(bool)
    if format in host.NUMPY_TYPES:
        return _downloaded(tensor, host.NUMPY_TYPES[format])
    transfer.check_readable(tensor.device.executor, tensor.shards)
    if not format.quantized:
        return values_of(launch(as_f32, (tensor,)))
    tensor = tensor if tensor.layout.whole else packed(tensor)
    return viewed(_decoded(tensor), tensor.layout)


@host.memory()
def blocks_of(tensor: Tensor) -> NDArray[np.uint8]:
    """GGML's bytes of a Tensor whose blocks run along its last axis, as one vector."""
    format = tensor.layout.format
    values = _downloaded(tensor, np.uint8 if format.quantized else f"u{format.block_bytes}")
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


def _downloaded(tensor: Tensor, dtype: Any) -> NDArray[Any]:
    """The elements as they are stored. A quantized row comes as its bytes."""
    executor = tensor.device.executor
    transfer.check_readable(executor, tensor.shards)
    tensor = tensor if tensor.layout.whole else packed(tensor)
    layout = tensor.layout
    stored = transfer.download(executor, layout, tensor.shards).view(dtype)
    if layout.format.quantized:
        stored = stored.reshape(layout.bounds[-1], layout.format.nbytes(layout.shape[-1:]))
    return viewed(stored, layout)


def _decoded(tensor: Tensor) -> NDArray[np.float32]:
    """The rows of a quantized storage, decoded by the same code that matmuls use."""
    rows, k = shape = tensor.layout.stored_shape
    matrix = tensor.viewed_as(tensor.layout._replace(offset=0, block_axis=-1).reshaped(shape))
    values, step = np.empty(shape, np.float32), max(DECODED_AT_ONCE // max(k, 1), 1)
    for start in range(0, rows if k else 0, step):
        values[start : start + step] = dequantized(matrix[start : start + step]).numpy()
    return values
