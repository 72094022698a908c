"""The kernels of LoRA, in which each token names its adapter."""

from dataclasses import dataclass

from cera_wgpu.formats.table import Format
from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.operands import LowRank
from cera_wgpu.runtime.capabilities import DeviceProfile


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
class RouterLogits(Shrink):
    """A router's matrix has as few rows as an adapter's A."""

    biased: bool

    template = "matmul/router_logits.wgsl"


@dataclass(frozen=True, kw_only=True)
class AdaptedGemv(FewRow):
    low_rank: LowRank

    template = "matmul/adapted_gemv.wgsl"

    @property
    def workgroup_bytes(self) -> int:
        return super().workgroup_bytes + 4 * self.lanes

    def fits(self, device: DeviceProfile) -> bool:
        form = self.form
        buffers = 6 + len(form.weights) + len(form.epilogue.addends) + form.norm
        plain = self.rows == 1 and not self.split and not self.x.prepared and not form.batch_axes
        return plain and form.quantized and buffers <= device.storage_buffers and super().fits(device)


@dataclass(frozen=True)
class Expand(BuiltIn):
    low_rank: LowRank
    biased: bool

    template = "matmul/expand.wgsl"
