"""The kernels of RoPE, the KV cache and attention."""

from dataclasses import dataclass
from math import gcd

from cera_wgpu.kernels.base import BuiltIn, ceil_div

LARGEST_HEAD = 256


@dataclass(frozen=True)
class Heads:
    """How a cache stores a head: in vectors of 16 bytes, padded with zeros."""

    size: int
    f16: bool

    @property
    def vectors(self) -> int:
        return ceil_div(self.size, 8 if self.f16 else 4)

    @property
    def padded(self) -> int:
        return self.vectors * (8 if self.f16 else 4)


@dataclass(frozen=True)
class Rotate(BuiltIn):
    head_size: int
    pairing: str

    template = "nn/rope.wgsl"


@dataclass(frozen=True)
class Append(BuiltIn):
    heads: Heads
    pairing: str | None
    norm: bool

    template = "nn/append.wgsl"

    @property
    def threads(self) -> int:
        return 32 * ceil_div(self.heads.padded, 64)

    @property
    def workgroup_bytes(self) -> int:
        return 4 * self.heads.padded


@dataclass(frozen=True)
class Attention(BuiltIn):
    heads: Heads
    rows: int  # a power of two
    keys: int  # a multiple of 32
    unroll: int
    staged: bool
    split: bool

    template = "nn/attention.wgsl"

    @property
    def tile(self) -> tuple[int, ...]:
        return self.rows, self.keys, self.heads.size

    @property
    def rows_scored(self) -> int:
        """By each thread."""
        return ceil_div(self.rows, self.threads // 32)

    @property
    def vector_unroll(self) -> int:
        return gcd(self.heads.vectors, max(self.unroll * 32 // self.keys, 1))

    @property
    def sharers(self) -> int:
        """The threads that exponentiate one row."""
        return min(self.threads // self.rows, 32)

    @property
    def rows_summed(self) -> int:
        """By each thread."""
        groups = 1 << ((self.threads // self.heads.vectors).bit_length() - 1)
        return ceil_div(self.rows, groups)

    @property
    def workgroup_bytes(self) -> int:
        return 4 * self.rows * (self.heads.padded + self.keys + 5) + 16 * (
            1 + self.staged * self.keys * self.heads.vectors
        )


@dataclass(frozen=True)
class Combine(BuiltIn):
    heads: Heads
    keys: int

    template = "nn/combine.wgsl"

    @property
    def workgroup_bytes(self) -> int:
        return 8 * self.threads


@dataclass(frozen=True)
class Advance(BuiltIn):
    template = "nn/advance.wgsl"
