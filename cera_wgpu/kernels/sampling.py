"""The kernels that choose tokens, and that carry them and their states from one step to the next."""

from dataclasses import dataclass, field

from cera_wgpu.kernels.base import BuiltIn


@dataclass(frozen=True)
class SamplingKernel(BuiltIn):
    unroll: int
    width: int = field(default=256, kw_only=True)  # a power of two, from 64 to 256

    @property
    def threads(self) -> int:
        return self.width

    @property
    def workgroup_bytes(self) -> int:
        return 8 * self.threads + 2560  # with two histograms of a byte's values


@dataclass(frozen=True)
class Adjust(SamplingKernel):
    template = "sampling/adjust.wgsl"


@dataclass(frozen=True)
class Scan(SamplingKernel):
    template = "sampling/scan.wgsl"

    @property
    def threads(self) -> int:
        return self.width if self.unroll > 1 else 64


@dataclass(frozen=True)
class Histogram(SamplingKernel):
    template = "sampling/histogram.wgsl"


@dataclass(frozen=True)
class Draw(SamplingKernel):
    template = "sampling/draw.wgsl"


@dataclass(frozen=True)
class Pick(SamplingKernel):
    logprobs: bool

    template = "sampling/pick.wgsl"

    @property
    def threads(self) -> int:
        return 64


@dataclass(frozen=True)
class Feed(BuiltIn):
    template = "sampling/feed.wgsl"


@dataclass(frozen=True)
class Keep(BuiltIn):
    template = "sampling/keep.wgsl"
