"""The kernels that attend to a KV cache."""

from dataclasses import dataclass
from math import gcd, lcm
from typing import ClassVar, Literal

from cera_wgpu.formats.table import Format
from cera_wgpu.kernels.base import BuiltIn, ceil_div
from cera_wgpu.kernels.cache import PAGE, BatchLayout, Heads, Preparation
from cera_wgpu.kernels.operands import Operand
from cera_wgpu.runtime.capabilities import DeviceProfile, MatrixUnits


@dataclass(frozen=True)
class AttentionForm:
    """What an attention computes, apart from its sizes. The causal rule includes sliding windows."""

    heads: Heads
    layout: BatchLayout
    rule: Literal["none", "causal", "explicit"] = "causal"
    mask: Format | None = None  # of an explicit mask: i32 keeps, and floats are added
    sinks: bool = False
    shifted: bool = False  # the values were scaled into f16's range
    aligned: bool = True  # the output's rows are whole vectors of four
    ahead: bool = False  # under the causal rule, a token of an image also sees the rest of that image


@dataclass(frozen=True)
class Attention(BuiltIn):
    form: AttentionForm
    split: bool  # over the keys, so that it stores partial results

    page: ClassVar[int] = PAGE

    @property
    def arithmetic(self) -> str:
        return "f32"


@dataclass(frozen=True)
class Decode(Attention):
    rows: int
    width: int
    unroll: int
    preparation: Preparation | None = None
    ahead: bool = True

    template = "attention/decode.wgsl"

    @property
    def variant(self) -> str:
        return "attention_decode"

    @property
    def threads(self) -> int:
        return self.width

    @property
    def keys(self) -> int:
        return self.width // 4 * self.unroll

    @property
    def lanes(self) -> int:
        """The threads that span a value."""
        return max(1 << (self.form.heads.octets - 1).bit_length(), 4)

    @property
    def groups(self) -> int:
        return self.width // self.lanes

    @property
    def tile(self) -> tuple[int, ...]:
        return self.rows, self.keys, self.form.heads.size

    @property
    def workgroup_bytes(self) -> int:
        heads, queries = self.form.heads, 4 * self.rows * self.form.heads.pitch
        if self.preparation:
            queries = self.preparation.workgroup_bytes(heads, self.rows) + 16 * self.rows
        return queries + self.rows * (16 * self.keys + 32 * self.width + 16 * ceil_div(self.groups, 2))

    @property
    def batch(self) -> int:
        """The most octets of a key, or of values, that a thread loads at once."""
        every = self.keys // self.groups
        return every if self.ahead or self.rows > 1 else min(every, 32 // self.form.heads.registers)

    @property
    def registers(self) -> int:
        """Of the loop over the keys, or else of merging the groups, which compilers unroll."""
        heads = self.form.heads
        loaded = heads.registers * (self.batch + self.unroll * heads.blocks * self.ahead)
        looping = 32 + loaded + self.rows * (14 + self.unroll) + 2 * self.keys // self.groups
        return max(looping, 24 + 2 * self.groups)

    def fits(self, device: DeviceProfile) -> bool:
        return self.width >= max(self.lanes, 4 * self.rows) and super().fits(device)


@dataclass(frozen=True)
class TiledAttention(Attention):
    rows: int  # a power of two, from 4
    keys: int  # a multiple of 32
    unroll: int
    ahead: bool = True

    template = "attention/tiled.wgsl"
    apart: ClassVar[bool] = False

    @property
    def variant(self) -> str:
        return "attention_tiled"

    @property
    def tile(self) -> tuple[int, ...]:
        return self.rows, self.keys, self.form.heads.size

    @property
    def rows_scored(self) -> int:
        """The rows that one thread scores."""
        return self.rows // (self.threads // 32)

    @property
    def rows_summed(self) -> int:
        """The rows for which one thread adds up values."""
        groups = 1 << ((self.threads // self.form.heads.octets).bit_length() - 1)
        return ceil_div(self.rows, groups)

    @property
    def octet_unroll(self) -> int:
        return gcd(self.form.heads.octets, max(self.unroll * 32 // self.keys, 1))

    @property
    def workgroup_bytes(self) -> int:
        heads = self.form.heads
        staged = self.keys * (heads.octets + 1) * (32 if heads.dtype == "f32" else 16)
        return staged + 4 * self.rows * (8 * heads.octets + self.keys + 8) + 4 * self.threads

    @property
    def registers(self) -> int:
        heads = self.form.heads
        loaded = ceil_div(self.keys * heads.octets, self.threads) * (2 * heads.registers + 2) * self.ahead
        return 56 + loaded + 9 * self.rows_summed + self.rows_scored * self.keys // 16 + 8 * self.unroll


@dataclass(frozen=True)
class MatrixAttention(Attention):
    groups_m: int
    groups_n: int
    down: int
    keys: int
    units: MatrixUnits
    apart: bool = False  # the tokens attend one by one, so its rows are the heads that share a KV head

    template = "attention/matrix.wgsl"

    @property
    def variant(self) -> str:
        return "attention_matrix"

    @property
    def arithmetic(self) -> str:
        return "f16"

    @property
    def rows(self) -> int:
        return self.groups_m * self.down * self.units.m

    @property
    def threads(self) -> int:
        return self.groups_m * self.groups_n * self.units.size

    @property
    def lanes(self) -> int:
        """The threads that share a row of scores."""
        return self.threads // self.rows

    @property
    def loaders(self) -> int:
        """The threads that share the loading of a key."""
        return max(1 << (self.threads // self.keys).bit_length() >> 1, 8)

    @property
    def padded(self) -> int:
        """The head size in whole fragments."""
        unit = lcm(self.units.k, self.groups_n * self.units.n)
        return ceil_div(8 * self.form.heads.octets, unit) * unit

    @property
    def score_pitch(self) -> int:
        return self.keys // 4 + min(self.lanes, 2)

    @property
    def tile(self) -> tuple[int, ...]:
        return self.rows, self.keys, self.form.heads.size

    @property
    def workgroup_bytes(self) -> int:
        size = 2 if self.units.dtype == "f16" else 4
        rows = self.rows * (16 * self.score_pitch + size * self.keys + 16)
        return 2 * self.keys * (size * self.padded + 16) + rows + 16

    @property
    def registers(self) -> int:
        sums = self.rows * (self.padded + self.keys) // self.threads
        keys = ceil_div(self.keys * self.loaders, self.threads)
        loaded = keys * (ceil_div(self.padded, 8 * self.loaders) * 2 * self.form.heads.registers + 4)
        rest = 44 if self.units.dtype == "f16" else 24  # the first as Intel's compiler needs
        return rest + sums + loaded + self.keys // self.lanes

    @property
    def fragments(self) -> int:
        return self.down * self.padded // self.units.k + 2

    def fits(self, device: DeviceProfile) -> bool:
        units = self.units
        return (
            units == device.matrix
            and device.subgroups
            and self.form.heads.dtype != "f32"
            and self.lanes in (1, 2, 4, 8)
            and self.keys % lcm(8 * self.lanes, units.k, self.groups_n * units.n) == 0
            and self.threads % self.loaders == 0
            and super().fits(device)
        )


@dataclass(frozen=True)
class Combine(BuiltIn):
    form: AttentionForm
    unroll: int

    template = "attention/combine.wgsl"

    @property
    def threads(self) -> int:
        return 64


@dataclass(frozen=True)
class Spans(BuiltIn):
    mask: Format

    template = "attention/spans.wgsl"

    @property
    def threads(self) -> int:
        return 64

    @property
    def workgroup_bytes(self) -> int:
        return 8 * self.threads


@dataclass(frozen=True)
class Recompute(BuiltIn):
    form: AttentionForm
    q: Operand
    k: Operand
    v: Operand

    template = "attention/recompute.wgsl"
