"""The matmul kernel for one input row or a few."""

from dataclasses import dataclass
from typing import Literal

from cera_wgpu.formats.table import Format
from cera_wgpu.kernels.matmul import Matmul
from cera_wgpu.kernels.operands import ROUNDED_INT8, Operand
from cera_wgpu.runtime.capabilities import DeviceProfile

Rounding = Literal["none", "before", "inline"]
_SUM_SLOTS = 1536  # leaves room for the largest codebook in WebGPU's default 16 KiB


@dataclass(frozen=True)
class FewRow(Matmul):
    rows: int
    lanes: int
    columns: int
    slices: int
    unroll: int
    rounding: Rounding
    ahead: bool = False

    template = "matmul/few_row.wgsl"
    longest_sum = 1 << 17

    @property
    def variant(self) -> str:
        return "gemv" if self.rows == 1 else "few_row"

    @property
    def arithmetic(self) -> str:
        return "f32" if self.rounding == "none" else "int8"

    @property
    def x(self) -> Operand:
        return ROUNDED_INT8 if self.rounding == "before" else self.form.x

    @property
    def threads(self) -> int:
        return self.lanes * self.slices

    @property
    def grouped(self) -> bool:
        return self.rows > 1

    @property
    def step(self) -> int:
        return 32 if self.form.quantized else 4

    @property
    def tile_m(self) -> int:
        return self.rows

    @property
    def tile_n(self) -> int:
        return self.lanes * self.columns

    @property
    def k_slices(self) -> int:
        """The slices that take turns along one row of weights."""
        return self.slices

    @property
    def tile_k(self) -> int:
        return self.step * self.k_slices * self.unroll

    @property
    def tile(self) -> tuple[int, ...]:
        return self.tile_m, self.tile_n, self.tile_k

    @property
    def scales_sums(self) -> bool:
        """With one row, scaling a block's sum is less work than scaling its weights."""
        return self.rows == 1 and not any(weight.format.offsets for weight in self.form.weights)

    def centres(self, format: Format) -> bool:
        """Whether the zero is taken from the weights, which with several rows is cheaper than summing x."""
        gains = self.rows > 1 and (self.rows, self.slices) != (4, 64)  # where it is slower on NVIDIA
        return gains and self.rounding == "inline" and format.zero in (8, 16, 32) and not format.wide

    @property
    def rows_a_round(self) -> int:
        """The rows whose sums meet in shared memory at one time."""
        slots = _SUM_SLOTS * (3 if self.threads > 256 else 1)  # or in 32 KiB, for a large workgroup
        return max(min(slots // (self.slices * len(self.form.weights) * self.tile_n), self.rows), 1)

    @property
    def sum_pitch(self) -> int:
        """Padded so that neighbouring slices write to different banks."""
        outputs = len(self.form.weights) * self.rows_a_round * self.tile_n
        return outputs + (self.lanes - outputs) % min(2 * self.lanes, 32)

    @property
    def sum_slots(self) -> int:
        return self.slices * self.sum_pitch

    @property
    def workgroup_bytes(self) -> int:
        return super().workgroup_bytes + 4 * (self.sum_slots + self.rows * self.slices * self.form.norm)

    @property
    def registers(self) -> int:
        """Sums, weights in flight, unpacked weights, and x."""
        waiting = self.unroll * (1 + 2 * self.ahead) - 1  # fetches, beside the one that is unpacked
        unpacked = 12 if self.form.quantized else 6
        column = sum(self.rows + unpacked + waiting * weight.registers for weight in self.form.weights)
        row = 4 * self.unroll if self.rounding == "inline" else 2 * self.unroll - 1
        floats = 16 * (self.rounding == "none" and self.rows > 8)
        return 36 + self.columns * column + self.rows * row + floats

    def fits(self, device: DeviceProfile) -> bool:
        if self.rounding == "inline" and not (device.subgroups and self.lanes == 8):
            return False
        return super().fits(device) and self.form.weights[0].kind != "patches"
