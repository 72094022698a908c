"""The kernels around a matmul over experts: choosing them, sorting tokens by them, and mixing the results."""

from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar, NamedTuple

from cera_wgpu.kernels.base import BuiltIn, ceil_div
from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.operands import Epilogue
from cera_wgpu.runtime.capabilities import DeviceProfile


@dataclass(frozen=True)
class Route(BuiltIn):
    scoring: str
    normalize: bool
    biased: bool
    capacity: int
    scaled: bool = False
    grouped: bool = False
    padded: bool = False

    template = "matmul/route.wgsl"

    @property
    def workgroup_bytes(self) -> int:
        return 12 * self.capacity


@dataclass(frozen=True)
class GroupPairs(BuiltIn):
    capacity: int
    width: int
    skips: bool

    template = "matmul/group_pairs.wgsl"

    @property
    def threads(self) -> int:
        return self.width

    @property
    def workgroup_bytes(self) -> int:
        return 4 * self.capacity + 8 * self.threads


@dataclass(frozen=True, kw_only=True)
class MixingGemv(FewRow):
    """Its form's one batch axis is the experts."""

    choices: int

    template = "matmul/mixing_gemv.wgsl"

    @property
    def variant(self) -> str:
        return "mixing_gemv"

    @property
    def k_slices(self) -> int:
        return self.slices >> (self.choices - 1).bit_length()

    def fits(self, device: DeviceProfile) -> bool:
        return self.rows == 1 and self.k_slices > 0 and not self.x.prepared and super().fits(device)


@dataclass(frozen=True)
class MixExperts(BuiltIn):
    epilogue: Epilogue

    template = "matmul/mix_experts.wgsl"


class ExpertCacheState(NamedTuple):
    """Where each part of a cache's state starts, in words. All zeros is an empty cache.

    Before them are three counts: the experts used, those found in the cache, and the last step's arrivals.
    """

    scores: int  # an f32 for each expert
    slot_of: int  # each expert's slot plus one
    expert_of: int  # each slot's expert plus one
    admitted: int  # the slots that the last step filled
    size: int


@dataclass(frozen=True)
class AdmitExperts(BuiltIn):
    experts: int
    slots: int

    template = "matmul/admit_experts.wgsl"
    decay: ClassVar[float] = 0.95  # of a score, in each step

    @property
    def state(self) -> ExpertCacheState:
        return ExpertCacheState(*accumulate((3, self.experts, self.experts, self.slots, self.slots)))

    @property
    def workgroup_bytes(self) -> int:
        return sum(
            ceil_div(words, 4) * 16 for words in (self.experts, self.experts, self.slots, self.slots, 3)
        )


@dataclass(frozen=True)
class FetchExperts(BuiltIn):
    template = "matmul/fetch_experts.wgsl"
