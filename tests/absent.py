"""GPUs that are not present: their profiles, and a Device that plans from a profile and runs nothing."""

from dataclasses import replace
from unittest.mock import MagicMock

import cera_wgpu as cw
from cera_wgpu.formats.storage import lay_out
from cera_wgpu.formats.table import lookup
from cera_wgpu.ops.launch import forcing
from cera_wgpu.runtime.ahead import Trace
from cera_wgpu.runtime.capabilities import DeviceProfile, MatrixUnits
from cera_wgpu.runtime.executor import Executor
from cera_wgpu.runtime.families import family_of
from cera_wgpu.runtime.memory import Buffer, Memory
from cera_wgpu.runtime.stream import TRANSFER_BYTES


def gpu(name, **changes):
    """The profile of a family's GPU with every feature but matrix units."""
    family = family_of(name)
    features = {"f16": True, "int8_dot": True, "subgroups": True}
    limits = {"threads": 1024, "workgroup_bytes": family.shared_bytes, "binding_bytes": 2**31 - 16}
    return DeviceProfile(**vars(family) | features | limits | changes)


H100 = gpu("NVIDIA", cores=132, storage_buffers=16, matrix=MatrixUnits(16, 16, 16, 32))
H100 = replace(H100, int8_matrix=MatrixUnits(16, 16, 32, 32, "i8"))
GPUS = {
    "no features": DeviceProfile(),
    "small limits": DeviceProfile(threads=128, int8_dot=True),
    "H100": H100,
    "H100 on wgpu": replace(H100, matrix=None, int8_matrix=None),
    "Radeon": gpu("AMD", matrix=MatrixUnits(16, 16, 16, 64)),
    "Arc": gpu("Intel", matrix=MatrixUnits(8, 8, 16, 8), subgroup_size=8),
    "Mac": gpu("Apple", threads=256, int8_dot=False, matrix=MatrixUnits(8, 8, 8, 32, "f32")),
}


def absent(profile):
    """Its buffers have no memory, and uploads to them are dropped."""
    device, stream = cw.Device.__new__(cw.Device), MagicMock(fault=None, transfer_bytes=TRANSFER_BYTES)
    stream.buffer = lambda size, *_, **__: Buffer(None, None, size)
    stream.write = lambda *_: None
    device.adapter = MagicMock(kind="discrete")
    device.stream, device.pipelines = stream, MagicMock(compiles_ahead=True)
    device.memory, device.route = Memory, "dawn" if profile.matrix else "unchecked"
    device.executor = Executor(stream, device.pipelines, profile)
    return device


def blank(device, dtype, *shape):
    layout = lay_out(lookup(dtype), shape, device.profile.binding_bytes)
    return cw.Tensor(device, layout, tuple(device.executor.allocate(16) for _ in layout.bounds[1:]))


def untuned():
    """Keeps planning from looking for stored tuning results, which belong to a real adapter."""
    return forcing(lambda problem, profile: None)


def kernels_of(call):
    """The kernels that a call on an absent device plans."""
    with untuned():
        return [kernel for kernel, _ in Trace().follow(call).kernels]
