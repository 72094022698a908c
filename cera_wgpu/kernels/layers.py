"""The kernels of recurrent layers, and of a norm that follows a layer."""

from dataclasses import dataclass
from typing import ClassVar

from cera_wgpu.kernels.base import BuiltIn, ceil_div


@dataclass(frozen=True)
class ShortConv(BuiltIn):
    taps: int
    gated: bool
    biased: bool = False

    template = "recurrent/short_conv.wgsl"


@dataclass(frozen=True)
class DeltaRule(BuiltIn):
    key_size: int  # a multiple of 4
    value_size: int
    parts: int  # threads that share a column of the state. They divide its vectors of four.
    tokens: int  # in shared memory at a time

    template = "recurrent/delta_rule.wgsl"
    columns: ClassVar[int] = 32
    shares: ClassVar[int] = 8

    @property
    def threads(self) -> int:
        return self.parts * self.columns

    @property
    def groups_a_head(self) -> int:
        return ceil_div(self.value_size, self.columns)

    @property
    def registers(self) -> int:
        """A thread has its part of a column of the state, of a key and of a query."""
        return 3 * self.key_size // self.parts + 32

    @property
    def workgroup_bytes(self) -> int:
        return (
            self.tokens * (8 * self.key_size + 4 * self.columns + 16 * self.shares + 32) + 16 * self.threads
        )


@dataclass(frozen=True)
class SelectiveScan(BuiltIn):
    state_size: int  # a multiple of 4
    head_size: int
    parts: int  # threads that share a column of the state. They divide its vectors of four.
    tokens: int  # in shared memory at a time

    template = "recurrent/selective_scan.wgsl"
    columns: ClassVar[int] = 32

    @property
    def threads(self) -> int:
        return self.parts * self.columns

    @property
    def groups_a_head(self) -> int:
        return ceil_div(self.head_size, self.columns)

    @property
    def workgroup_bytes(self) -> int:
        return self.tokens * (8 * self.state_size + 8 * self.columns + 4 * self.threads + 4) + 16


@dataclass(frozen=True)
class GatedNorm(BuiltIn):
    size: int

    template = "recurrent/gated_norm.wgsl"

    @property
    def threads(self) -> int:
        return 32

    @property
    def workgroup_bytes(self) -> int:
        return 4 * self.threads


@dataclass(frozen=True)
class AddNormed(BuiltIn):
    size: int
    width: int
    groups: int = 0

    template = "nn/add_normed.wgsl"

    @property
    def threads(self) -> int:
        return self.width

    @property
    def workgroup_bytes(self) -> int:
        return 5 * self.width
