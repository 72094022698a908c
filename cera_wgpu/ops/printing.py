"""A Tensor's values as text. Only those that NumPy would show are read back."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cera_wgpu.ops.copies import packed
from cera_wgpu.ops.take import dequantized
from cera_wgpu.runtime.executor import recorder
from cera_wgpu.tensor import Tensor


def text_of(tensor: Tensor) -> str:
    """Returns what `str` gives for an array of the values, or the `repr` if there are none yet."""
    if recorder.get() or tensor.shards[0].pool is not tensor.device.executor.pool:
        return repr(tensor)
    options = np.get_printoptions()
    if tensor.size <= options["threshold"] or not tensor.shape:
        return str(tensor.numpy())
    edge = max(options["edgeitems"], 1)
    cut = [axis for axis, size in enumerate(tensor.shape) if size > 2 * edge]
    values = _corners(tensor, cut, edge)
    for axis in cut:
        values = np.insert(values, edge, 0, axis)  # which NumPy shows as "..."
    return np.array2string(values, threshold=0)


def _corners(tensor: Tensor, axes: list[int], edge: int) -> NDArray[Any]:
    """The values within `edge` of both ends of these axes."""
    if not tensor.layout.format.quantized:
        return _ends(tensor, axes, edge).numpy()
    order, blocks = tensor.layout.blocks_last, tensor.ndim + tensor.layout.block_axis
    rows = _ends(tensor.transpose(order), [order[axis] for axis in axes if axis != blocks], edge)
    return _corners(dequantized(rows).transpose(order), [axis for axis in axes if axis == blocks], edge)


def _ends(tensor: Tensor, axes: list[int], edge: int) -> Tensor:
    """Copies the ends in one launch, through a view in which each of these axes is two: end and place."""
    shape: list[int] = []
    strides: list[int] = []
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.layout.strides)):
        shape += (2, edge) if axis in axes else (size,)
        strides += (stride * (size - edge), stride) if axis in axes else (stride,)
    ends = tensor.viewed_as(tensor.layout.strided(tuple(shape), tuple(strides), tensor.layout.offset))
    return packed(ends).reshape([2 * edge if axis in axes else n for axis, n in enumerate(tensor.shape)])
