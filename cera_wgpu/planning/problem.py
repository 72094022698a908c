"""A matmul's sizes and formats, and the choice of kernel that planning makes for one."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from cera_wgpu.kernels.base import BuiltIn, ceil_div
from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.matmul import Matmul
from cera_wgpu.kernels.operands import Form
from cera_wgpu.kernels.short_matrix import ShortMatrix
from cera_wgpu.kernels.staged import Matrix
from cera_wgpu.runtime.capabilities import DeviceProfile

SHORTEST_INT8 = 256
FEW_ROWS = 16
INLINE_ROWS = 6  # that every workgroup can afford to quantize for itself
LARGE_WEIGHT = 1 << 15  # elements for each core, beyond which a split tile repays its extra launch

Kernel = TypeVar("Kernel", bound=BuiltIn, covariant=True)


@dataclass(frozen=True)
class Choice(Generic[Kernel]):
    """A kernel for a matmul or an attention."""

    kernel: Kernel
    splits: int = 1  # of K or of the keys, to give a small output more workgroups
    route: str | None = None


@dataclass(frozen=True)
class Problem:
    form: Form
    m: int
    n: int
    k: int
    batch: int
    fast: bool

    def tiles(self, kernel: Matmul) -> int:
        return self.batch * ceil_div(self.m, kernel.tile[0]) * ceil_div(self.n, kernel.tile[1])

    def allows(self, kernel: Matmul, device: DeviceProfile) -> bool:
        """Whether the kernel computes this, in arithmetic that the precision permits, on this device."""
        if isinstance(kernel, FewRow) and kernel.rows == 1 and self.m > 1 and not self.form.experts:
            return False
        normalizes = isinstance(kernel, FewRow) and kernel.rounding == "inline"
        if self.form.norm and not normalizes:
            return False
        if isinstance(kernel, ShortMatrix) and self.k % kernel.span:
            return False
        if self.k > kernel.longest_sum and (self.form.whole_sums or not kernel.tile):
            return False
        if self.form.experts and not kernel.tile:
            return False
        exact = kernel.arithmetic == "f32" and not isinstance(kernel, Matrix)
        return (self.fast or exact) and kernel.fits(device)

    def suits(self, kernel: Matmul, device: DeviceProfile) -> bool:
        """Whether it may be chosen. Over too few blocks, int8's errors can exceed the bound."""
        return self.allows(kernel, device) and (kernel.arithmetic != "int8" or self.k >= SHORTEST_INT8)

    def launched(self, choice: Choice[Matmul]) -> tuple[Matmul, int]:
        """Returns the kernel that a choice launches, and the length of its sums."""
        kernel = choice.kernel
        if not kernel.tile or kernel.form.whole_sums or kernel.arithmetic == "i8":
            return kernel, self.k
        splits = max(choice.splits, ceil_div(self.k, kernel.longest_sum))
        length = ceil_div(self.k, splits * kernel.tile[2]) * kernel.tile[2]
        return replace(kernel, split=length < self.k), length
