"""The kernels of LoRA, in which each token names its adapter."""

from dataclasses import dataclass

from cera_wgpu.formats.table import Format
from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.operands import LowRank


@dataclass(frozen=True)
class Shrink(BuiltIn):
    format: Format
    several: bool
    norm: bool
    aligned: bool
    ranks: int
    unroll: int
    width: int

    template = "matmul/shrink.wgsl"

    @property
    def threads(self) -> int:
        return self.width

    @property
    def sums(self) -> int:
        """One for each row of A, and the norm's."""
        return self.ranks + self.norm

    @property
    def lanes(self) -> int:
        """The threads that share the adding up of one sum."""
        return min(1 << (self.width // self.sums).bit_length() - 1, 16)

    @property
    def workgroup_bytes(self) -> int:
        return 4 * self.sums * (self.width + self.lanes)


@dataclass(frozen=True)
class Expand(BuiltIn):
    low_rank: LowRank
    biased: bool

    template = "matmul/expand.wgsl"
