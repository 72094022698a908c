"""The kernels that choose tokens, and that carry them and their states from one step to the next."""

from dataclasses import dataclass

from cera_wgpu.kernels.base import BuiltIn


@dataclass(frozen=True)
class SamplingKernel(BuiltIn):
    unroll: int

    @property
    def threads(self) -> int:
        return 256  # one for each value of a byte

    @property
    def workgroup_bytes(self) -> int:
        return 17 * self.threads + 256


@dataclass(frozen=True)
class Adjust(SamplingKernel):
    template = "sampling/adjust.wgsl"


@dataclass(frozen=True)
class Scan(SamplingKernel):
    template = "sampling/scan.wgsl"

    @property
    def threads(self) -> int:
        return 256 if self.unroll > 1 else 64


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
