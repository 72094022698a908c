"""The kernels that work along each row of a tensor."""

from dataclasses import dataclass
from typing import ClassVar

from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.operands import Operand


@dataclass(frozen=True)
class RowKernel(BuiltIn):
    longest: ClassVar[int] = 1 << 21  # keeps a thread's loops under Mesa 22's cap of 65535 trips

    @property
    def workgroup_bytes(self) -> int:
        return 4 * self.threads


@dataclass(frozen=True)
class RmsNorm(RowKernel):
    x: Operand
    gains: Operand

    template = "nn/rms_norm.wgsl"


@dataclass(frozen=True)
class Softmax(RowKernel):
    template = "nn/softmax.wgsl"


@dataclass(frozen=True)
class Argmax(RowKernel):
    first: bool
    last: bool

    template = "nn/argmax.wgsl"
    each: ClassVar[int] = 8
