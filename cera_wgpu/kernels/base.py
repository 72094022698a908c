"""What every built-in kernel has in common."""

from dataclasses import dataclass, fields
from typing import ClassVar

from cera_wgpu.runtime.capabilities import DeviceProfile
from cera_wgpu.runtime.source import Source, render


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclass(frozen=True)
class BuiltIn:
    """A template with its parameters. The template sees each field by its name, and the whole as `kernel`."""

    template: ClassVar[str]

    @property
    def trusted(self) -> bool:
        return True

    @property
    def variant(self) -> str:
        return self.template.split("/")[1].removesuffix(".wgsl")

    @property
    def tile(self) -> tuple[int, ...]:
        return ()

    @property
    def threads(self) -> int:
        return 128

    @property
    def workgroup_bytes(self) -> int:
        return 0

    @property
    def registers(self) -> int:
        """An estimate of the 32-bit values that a thread holds at once, for kernels that can hold many."""
        return 0

    @property
    def fragments(self) -> int:
        """The operands of matrix units that it holds at once. Their registers depend on the GPU."""
        return 0

    def fits(self, device: DeviceProfile) -> bool:
        if any(self._is_same_choice(failed) for failed in device.failed):
            return False
        return self.threads <= device.threads and self.workgroup_bytes <= device.workgroup_bytes

    def _is_same_choice(self, other: object) -> bool:
        """Planning chooses a kernel first, and only then whether to split its work, and how to store."""
        names = (field.name for field in fields(self) if field.name not in ("split", "quads"))
        return type(other) is type(self) and all(getattr(self, n) == getattr(other, n) for n in names)

    def source(self) -> Source:
        return render(self.template, {"kernel": self} | {f.name: getattr(self, f.name) for f in fields(self)})
