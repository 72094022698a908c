"""The kernels that fill a KV cache, and RoPE."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from cera_wgpu.kernels.base import BuiltIn, ceil_div
from cera_wgpu.kernels.operands import Operand

PAGE = 32  # tokens
LARGEST_HEAD = 512
CACHE_DTYPES = ("f32", "f16", "q8_0")

BatchLayout = Literal["paged", "dense"]


@dataclass(frozen=True)
class Heads:
    """How a cache stores one head of one token, as templates/attention/cache.wgsl describes it."""

    size: int
    dtype: str

    @property
    def blocks(self) -> int:
        return ceil_div(self.size, 32)

    @property
    def pitch(self) -> int:
        """The elements of a head in shared memory."""
        return 32 * self.blocks

    @property
    def octets(self) -> int:
        return 4 * self.blocks if self.dtype == "q8_0" else ceil_div(self.size, 8)

    @property
    def registers(self) -> int:
        """What an octet takes as it is stored. Q8_0's three words are allotted as four."""
        return 8 if self.dtype == "f32" else 4

    @property
    def row_elements(self) -> int:
        if self.dtype == "q8_0":
            return self.octets + ceil_div(self.blocks, 4)
        return self.octets * (2 if self.dtype == "f32" else 1)

    def token_bytes(self, kv_heads: int) -> int:
        """The size of one token's keys and values in one layer."""
        return 2 * kv_heads * self.row_elements * (8 if self.dtype == "q8_0" else 16)


@dataclass(frozen=True)
class Preparation:
    """What happens to the heads of q and k: an RMS norm, and then RoPE on the first `rotary` elements."""

    norm: bool
    pairing: str | None
    rotary: int
    offsets: bool = False  # the word before a sequence's block table is added to its positions
    value_norm: bool = False  # v is normalized too, without a weight
    given: Literal["qkv", "qk", "q"] = "qkv"  # without v, it is the raw k; without k, the cache has both
    sections: tuple[int, ...] = ()  # M-RoPE's pairs for time, row and column, in a step with images
    growing: bool = False  # q is scaled by a factor that grows with the position

    def workgroup_bytes(self, heads: Heads, rows: int) -> int:
        return (rows + 2) * heads.pitch * (6 if self.norm else 4) + 16 * ceil_div(heads.blocks, 2)


@dataclass(frozen=True)
class Append(BuiltIn):
    heads: Heads
    preparation: Preparation
    rows: int

    template = "attention/append.wgsl"
    page: ClassVar[int] = PAGE

    @property
    def threads(self) -> int:
        return min(self.heads.pitch, 128)

    @property
    def workgroup_bytes(self) -> int:
        return self.preparation.workgroup_bytes(self.heads, self.rows)


@dataclass(frozen=True)
class Pack(BuiltIn):
    heads: Heads
    q: Operand
    k: Operand
    v: Operand
    shifted: bool

    template = "attention/pack.wgsl"


@dataclass(frozen=True)
class Ranges(BuiltIn):
    k: Operand
    v: Operand

    template = "attention/ranges.wgsl"
    tokens: ClassVar[int] = 64

    @property
    def workgroup_bytes(self) -> int:
        return 8 * self.threads


@dataclass(frozen=True)
class Rotate(BuiltIn):
    rotary: int
    pairing: str

    template = "attention/rope.wgsl"


@dataclass(frozen=True)
class Advance(BuiltIn):
    template = "attention/advance.wgsl"


@dataclass(frozen=True)
class Describe(BuiltIn):
    template = "attention/describe.wgsl"


@dataclass(frozen=True)
class TokenStates(BuiltIn):
    store: bool

    template = "attention/token_states.wgsl"
    page: ClassVar[int] = PAGE


@dataclass(frozen=True)
class CopyRows(BuiltIn):
    template = "attention/copy_rows.wgsl"
