"""The kernels around a matmul: rounding before it, and adding up after it."""

from dataclasses import dataclass
from typing import Literal

from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.operands import Epilogue, Operand


@dataclass(frozen=True, kw_only=True)
class Rounder(BuiltIn):
    """Rounds an operand, after an RMS norm if `norm` is set."""

    x: Operand
    width: int
    norm: bool = False

    @property
    def threads(self) -> int:
        return self.width

    @property
    def norm_bytes(self) -> int:
        return 4 * (self.threads + 32) * self.norm

    @property
    def workgroup_bytes(self) -> int:
        return self.x.workgroup_bytes + 16 + self.norm_bytes


@dataclass(frozen=True)
class RoundInt8(Rounder):
    batch_axes: int

    template = "matmul/round_int8.wgsl"

    @property
    def workgroup_bytes(self) -> int:
        return self.norm_bytes


@dataclass(frozen=True)
class RoundF16(Rounder):
    batch_axes: int
    convert: bool

    template = "matmul/round_f16.wgsl"


@dataclass(frozen=True)
class RoundRotated(Rounder):
    stage: Literal["whole", "measure", "convert"]

    template = "matmul/rotate.wgsl"


@dataclass(frozen=True)
class Reduce(BuiltIn):
    epilogue: Epilogue
    batch_axes: int

    template = "matmul/reduce.wgsl"
