"""The kernels that work along each row of a tensor."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.movement import Access

Stage = Literal["whole", "measure", "apply"]


@dataclass(frozen=True)
class Normalize(BuiltIn):
    function: str  # softmax, log_softmax, layer_norm or rms_norm
    stage: Stage
    operands: tuple[tuple[str, Access], ...]  # x, and then perhaps weight and bias
    out: Access
    rank: int  # of the axes before the last
    lanes: int  # a power of two
    vectors: int
    width: int  # a multiple of `lanes`

    template = "nn/normalize.wgsl"

    @property
    def variant(self) -> str:
        return self.function + "_statistics" * (self.stage == "measure")

    @property
    def threads(self) -> int:
        return self.width

    @property
    def workgroup_bytes(self) -> int:
        return 4 * self.threads

    @property
    def levels(self) -> list[tuple[int, int]]:
        """The tree in which lanes combine their values: each level's distance and fan-in."""
        return [(8**level, min(self.lanes // 8**level, 8)) for level in range(4) if 8**level < self.lanes]


@dataclass(frozen=True)
class NormalizeParts(Normalize):
    """Its stage is "whole", though each workgroup holds only a part of a row."""

    subgroup: int  # its threads, which must be neighbours

    template = "nn/normalize_parts.wgsl"

    @property
    def variant(self) -> str:
        return f"{self.function}_parts"

    @property
    def workgroup_bytes(self) -> int:
        return 4 * self.threads + 32


@dataclass(frozen=True)
class Argmax(BuiltIn):
    first: bool
    last: bool

    template = "nn/argmax.wgsl"
    each: ClassVar[int] = 8

    @property
    def workgroup_bytes(self) -> int:
        return 8


@dataclass(frozen=True)
class TopK(BuiltIn):
    x: Access | None  # None after the first round
    last: bool
    rank: int

    template = "nn/top_k.wgsl"
