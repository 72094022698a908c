"""The kernels of latent attention, whose cache has one row a token for all heads."""

from dataclasses import dataclass
from typing import ClassVar

from cera_wgpu.kernels.attention import AttentionForm
from cera_wgpu.kernels.base import BuiltIn, ceil_div
from cera_wgpu.kernels.cache import PAGE, Heads
from cera_wgpu.runtime.capabilities import DeviceProfile, MatrixUnits

LARGEST_RANK = 512
RANK_STEP = 32


@dataclass(frozen=True)
class OverLatents(BuiltIn):
    heads: Heads  # of a cached row: the latent, and then the rotated key
    rank: int  # the size of the latent, a multiple of RANK_STEP

    page: ClassVar[int] = PAGE


@dataclass(frozen=True)
class LatentAppend(OverLatents):
    template = "attention/latent_append.wgsl"

    @property
    def end_pairs(self) -> int:
        """The pairs of elements that follow the latent, with their padding."""
        return 4 * self.heads.octets - self.rank // 2

    @property
    def workgroup_bytes(self) -> int:
        return 32 * self.heads.octets + 4 * self.threads


@dataclass(frozen=True)
class LatentAttention(OverLatents):
    rows: int  # heads
    split: bool  # over the keys, so that it stores partial results

    @property
    def form(self) -> AttentionForm:
        """Of the results, which are as long as the latent."""
        return AttentionForm(Heads(self.rank, "f32"), "paged")

    @property
    def keys(self) -> int:
        raise NotImplementedError

    @property
    def tile(self) -> tuple[int, ...]:
        return self.rows, self.keys, self.heads.size


@dataclass(frozen=True)
class PlainLatent(LatentAttention):
    width: int  # 128 or more
    unroll: int  # at most 4, and at most 8 / rows

    template = "attention/latent.wgsl"

    @property
    def threads(self) -> int:
        return self.width

    @property
    def keys(self) -> int:
        return self.width // 8 * self.unroll

    @property
    def lanes(self) -> int:
        """The threads that span a latent."""
        return max(1 << (self.rank // 8 - 1).bit_length(), 8)

    @property
    def registers(self) -> int:
        loaded = self.unroll * max(ceil_div(self.heads.octets, 8), self.lanes // 8)
        return 40 + loaded * (self.heads.registers + 1) + self.rows * (12 + self.unroll)

    @property
    def workgroup_bytes(self) -> int:
        return self.rows * (32 * self.heads.octets + 8 * self.keys + 16) + 32 * (self.width + 4)


@dataclass(frozen=True)
class MatrixLatent(LatentAttention):
    subgroups: int  # each takes a multiple of 16 columns of the latent
    units: MatrixUnits

    template = "attention/latent_matrix.wgsl"

    @property
    def threads(self) -> int:
        return max(self.subgroups * self.units.size, 4 * self.rows)

    @property
    def keys(self) -> int:
        return 16

    @property
    def padded(self) -> int:
        """The size of a cached row in whole fragments."""
        return ceil_div(8 * self.heads.octets, self.units.k) * self.units.k

    @property
    def registers(self) -> int:
        sums = self.rows * (self.rank // self.subgroups + self.keys) // self.units.size
        return 40 + sums + ceil_div(2 * self.padded, self.threads) * 8

    @property
    def fragments(self) -> int:
        return self.rows // self.units.m * ceil_div(self.padded, self.subgroups * self.units.k) + 2

    @property
    def workgroup_bytes(self) -> int:
        return (
            self.keys * (2 * self.padded + 16)
            + self.rows * (80 * self.subgroups + 56)
            + 4 * self.threads
            + 16
        )

    def fits(self, device: DeviceProfile) -> bool:
        units = self.units
        return (
            units == device.matrix
            and device.subgroups
            and units.dtype == "f16"
            and {units.m, units.n, units.k} <= {8, 16}
            and self.heads.dtype != "f32"
            and super().fits(device)
        )
