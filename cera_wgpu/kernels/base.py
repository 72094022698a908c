"""What every built-in kernel has in common."""

from dataclasses import dataclass, fields
from typing import ClassVar

from cera_wgpu.runtime.capabilities import Capabilities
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

    def fits(self, device: Capabilities) -> bool:
        return self.threads <= device.threads and self.workgroup_bytes <= device.workgroup_bytes

    def source(self) -> Source:
        return render(self.template, {"kernel": self} | {f.name: getattr(self, f.name) for f in fields(self)})
