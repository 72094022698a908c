"""The kernels of recurrent layers, and of a norm that follows a layer."""

from dataclasses import dataclass
from typing import ClassVar

from cera_wgpu.kernels.base import BuiltIn


@dataclass(frozen=True)
class ShortConv(BuiltIn):
    taps: int
    gated: bool

    template = "recurrent/short_conv.wgsl"


@dataclass(frozen=True)
class DeltaRule(BuiltIn):
    key_size: int  # a multiple of 4
    value_size: int

    template = "recurrent/delta_rule.wgsl"
    parts: ClassVar[int] = 8

    @property
    def threads(self) -> int:
        return self.value_size

    @property
    def _token_bytes(self) -> int:
        return 8 * self.key_size + 4 * self.value_size + 20 * self.parts + 12

    @property
    def tokens(self) -> int:
        """The tokens in shared memory at a time."""
        return max(min(16000 // self._token_bytes, 8), 1)

    @property
    def workgroup_bytes(self) -> int:
        return self.tokens * self._token_bytes + 48


@dataclass(frozen=True)
class AddNormed(BuiltIn):
    size: int
    width: int

    template = "nn/add_normed.wgsl"

    @property
    def threads(self) -> int:
        return self.width

    @property
    def workgroup_bytes(self) -> int:
        return 5 * self.width
