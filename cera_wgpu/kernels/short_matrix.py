"""The matmul kernel for a few rows on matrix units."""

from dataclasses import dataclass
from typing import ClassVar

from cera_wgpu.kernels.matmul import Matmul
from cera_wgpu.kernels.operands import ROUNDED_F16, Operand
from cera_wgpu.kernels.staged import Stage
from cera_wgpu.runtime.capabilities import DeviceProfile, MatrixUnits


@dataclass(frozen=True)
class ShortMatrix(Matmul):
    rows: int
    tile_n: int
    slices: int
    depth: int
    inline: bool
    units: MatrixUnits

    template = "matmul/short_matrix.wgsl"
    # Shared memory is laid out as for a Matrix whose tile is one run deep.
    vector: ClassVar[int] = 8
    slots_a_vector: ClassVar[int] = 1
    pitch: ClassVar[int] = 5

    @property
    def arithmetic(self) -> str:
        return "f16"

    @property
    def x(self) -> Operand:
        return self.form.x if self.inline else ROUNDED_F16

    @property
    def threads(self) -> int:
        return self.slices * self.units.size

    @property
    def lanes(self) -> int:
        """The threads of a subgroup that take different weight rows. The others take further runs."""
        return min(self.tile_n, self.units.size)

    @property
    def span(self) -> int:
        """The length of a subgroup's step along K, which has to divide K."""
        return 32 * self.depth * self.units.size // self.lanes

    @property
    def tile_m(self) -> int:
        return self.rows

    @property
    def tile(self) -> tuple[int, ...]:
        return self.rows, self.tile_n, self.span

    @property
    def stages(self) -> list[Stage]:
        return [Stage(name, w, self.tile_n, 32, 1, 1) for name, w in self.form.named_weights.items()]

    @property
    def columns(self) -> list[tuple[str, int]]:
        """Each fragment's weight and first column. Those of a gate and of up alternate."""
        return [(name, n) for n in range(0, self.tile_n, self.units.n) for name in self.form.named_weights]

    @property
    def strip_pitch(self) -> int:
        return self.units.n // 2 + 2

    @property
    def own_vectors(self) -> int:
        """A subgroup's part of shared memory, which holds x, weights and sums in turn."""
        return max(self.units.size * self.pitch, self.units.m * max(self.span // 8 + 1, self.strip_pitch))

    @property
    def vectors(self) -> int:
        return self.slices * self.own_vectors

    @property
    def workgroup_bytes(self) -> int:
        return super().workgroup_bytes + 16 * self.vectors + 4 * self.slices * self.rows * self.inline

    def fits(self, device: DeviceProfile) -> bool:
        units, octets = self.units, self.span // 8
        return (
            units == device.matrix
            and units.dtype == "f16"
            and (device.lockstep or device.cpu)
            and self.form.quantized
            and not self.form.experts
            and (self.form.x.kind == "aligned" or not self.inline)
            and self.tile_n % units.n == 0
            and octets <= min(units.size, 16)
            and self.rows * octets % units.size == 0
            and super().fits(device)
        )
