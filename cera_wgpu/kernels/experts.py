"""The kernels around a matmul over experts: choosing them, sorting tokens by them, and mixing the results."""

from dataclasses import dataclass

from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.operands import Epilogue


@dataclass(frozen=True)
class Route(BuiltIn):
    scoring: str
    normalize: bool
    biased: bool
    capacity: int

    template = "matmul/route.wgsl"

    @property
    def workgroup_bytes(self) -> int:
        return 12 * self.capacity


@dataclass(frozen=True)
class GroupPairs(BuiltIn):
    capacity: int

    template = "matmul/group_pairs.wgsl"

    @property
    def threads(self) -> int:
        return 256

    @property
    def workgroup_bytes(self) -> int:
        return 4 * self.capacity + 8 * self.threads


@dataclass(frozen=True)
class MixExperts(BuiltIn):
    epilogue: Epilogue

    template = "matmul/mix_experts.wgsl"
