"""The kernels around a matmul: rounding before it, and adding up after it."""

from dataclasses import dataclass
from typing import Literal

from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.operands import Epilogue, Operand


@dataclass(frozen=True)
class RoundInt8(BuiltIn):
    x: Operand
    batch_axes: int
    width: int
    norm: bool = False

    template = "matmul/round_int8.wgsl"

    @property
    def threads(self) -> int:
        return self.width

    @property
    def workgroup_bytes(self) -> int:
        return 4 * (self.threads + 32) * self.norm


@dataclass(frozen=True)
class RoundF16(BuiltIn):
    x: Operand
    batch_axes: int
    convert: bool
    width: int
    norm: bool = False

    template = "matmul/round_f16.wgsl"

    @property
    def threads(self) -> int:
        return self.width

    @property
    def workgroup_bytes(self) -> int:
        return self.x.workgroup_bytes + 16 + 4 * (self.threads + 32) * self.norm


@dataclass(frozen=True)
class Rotate(BuiltIn):
    x: Operand
    stage: Literal["whole", "measure", "convert"]
    width: int
    norm: bool = False

    template = "matmul/rotate.wgsl"

    @property
    def threads(self) -> int:
        return self.width

    @property
    def workgroup_bytes(self) -> int:
        return self.x.workgroup_bytes + 16 + 4 * (self.threads + 32) * self.norm


@dataclass(frozen=True)
class Reduce(BuiltIn):
    epilogue: Epilogue
    batch_axes: int

    template = "matmul/reduce.wgsl"
