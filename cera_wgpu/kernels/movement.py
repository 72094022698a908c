"""The kernels that move elements and combine them one by one."""

from dataclasses import dataclass

from cera_wgpu.formats.table import Format
from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.operands import Operand


@dataclass(frozen=True)
class Map(BuiltIn):
    operation: str  # add, multiply, convert, copy or zero
    inputs: tuple[Format, ...]
    rank: int

    template = "lib/map.wgsl"

    @property
    def variant(self) -> str:
        return self.operation


@dataclass(frozen=True)
class CopyPlane(BuiltIn):
    rank: int

    template = "lib/copy_plane.wgsl"


@dataclass(frozen=True)
class Take(BuiltIn):
    w: Operand

    template = "lib/take.wgsl"

    @property
    def workgroup_bytes(self) -> int:
        return self.w.workgroup_bytes
