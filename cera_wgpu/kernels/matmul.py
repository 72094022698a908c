"""What the matmul kernels have in common, and those that need no tile."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.operands import Form, Operand
from cera_wgpu.runtime.capabilities import DeviceProfile


@dataclass(frozen=True)
class Matmul(BuiltIn):
    """A workgroup computes `tile[0]` by `tile[1]` outputs, in steps of `tile[2]` along K."""

    form: Form
    split: bool  # along K, so that it stores partial sums

    # Longer sums are split. That keeps f32's error in bounds, and loops under Mesa 22's cap of 65535 trips.
    longest_sum: ClassVar[int] = 1 << 14

    @property
    def arithmetic(self) -> str:
        """What it multiplies: f32, int8 or f16."""
        return "f32"

    @property
    def x(self) -> Operand:
        """x as the kernel reads it."""
        return self.form.x

    @property
    def grouped(self) -> bool:
        """Whether a matmul over experts needs its rows sorted by expert."""
        return True

    @property
    def operands(self) -> dict[str, Operand]:
        return {"x": self.x, **self.form.named_weights}

    @property
    def branches(self) -> list[Self]:
        """The kernel itself, and the one that stands in for it in the workgroups of the form's tail."""
        if not (tail := self.form.tail):
            return [self]
        return [self, replace(self, form=replace(self.form, weights=(tail,), tail=None, names=("tail",)))]

    @property
    def bound_operands(self) -> dict[str, Operand]:
        return {name: operand for branch in self.branches for name, operand in branch.operands.items()}

    @property
    def workgroup_bytes(self) -> int:
        return sum(weight.workgroup_bytes for weight in (*self.form.weights, self.form.tail) if weight)

    def fits(self, device: DeviceProfile) -> bool:
        return super().fits(device) and (
            self.arithmetic != "int8" or (device.int8_dot and self.form.quantized)
        )


@dataclass(frozen=True)
class Tiny(Matmul):
    template = "matmul/tiny.wgsl"

    def fits(self, device: DeviceProfile) -> bool:
        return super().fits(device) and not self.form.quantized and not self.split


@dataclass(frozen=True)
class Direct(Matmul):
    pixels: int

    template = "conv/direct.wgsl"

    def fits(self, device: DeviceProfile) -> bool:
        return super().fits(device) and self.form.weights[0].kind == "patches" and not self.split
