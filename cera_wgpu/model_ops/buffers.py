"""Tensors that change in place, and the check that an operand is one buffer."""

from cera_wgpu.errors import LimitError
from cera_wgpu.formats.storage import lay_out
from cera_wgpu.formats.table import Format
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.device import Device
from cera_wgpu.tensor import Tensor


def mutable(device: Device, format: Format, *shape: int) -> Tensor:
    """Returns a Tensor of no content, which kernels or `overwrite` change in place."""
    layout = lay_out(format, shape, device.profile.binding_bytes)
    shards = tuple(device.executor.allocate(size, reusable=False) for size in layout.shard_bytes())
    return Tensor(device, layout, shards)


def overwrite(tensor: Tensor, data: bytes | memoryview) -> None:
    """Replaces the first bytes of a mutable Tensor, after everything that was launched so far."""
    tensor.device.stream.write(tensor.shards[0].buffer, 0, memoryview(data).cast("B"))


def in_one_binding(view: View) -> View:
    if view.cut():
        raise LimitError(f"a Tensor of shape {view.shape} exceeds one binding; pass fewer tokens at a time")
    return view
