"""The form of a matmul: how its operands are loaded, and what becomes of its sums."""

from dataclasses import dataclass
from typing import Literal

from cera_wgpu.formats.layout import header
from cera_wgpu.formats.table import F16, F32, Format

ACTIVATIONS = ("relu", "gelu", "silu")


@dataclass(frozen=True)
class Operand:
    """The kinds: quantized `blocks`; `aligned`, `rows` and `columns`, which are dense and lie in vectors
    along K, in single elements along K, or otherwise; the `patches` of an image; x rounded to `int8` or to
    `f16`; either operand `rotated` and then rounded to int8.
    """

    kind: Literal["blocks", "aligned", "rows", "columns", "patches", "int8", "f16", "rotated"]
    format: Format
    window: tuple[int, int] | None = None
    cached: bool = False  # blocks, some of which are read from a second buffer

    @property
    def prepared(self) -> bool:
        return self.kind == "int8" or self.patched

    @property
    def patched(self) -> bool:
        """Whether it is laid out as templates/matmul/patches.wgsl says."""
        return self.kind in ("f16", "rotated")

    @property
    def row_type(self) -> str:
        return {"blocks": "vec2<u32>", "patches": "vec3<u32>"}.get(self.kind, "u32")

    @property
    def along_k(self) -> bool:
        """Whether neighbouring threads should take neighbouring chunks of a row, not of a column."""
        return self.kind not in ("blocks", "columns", "patches")

    @property
    def registers(self) -> int:
        """What one fetch takes: 32 quantized or int8 values, or else a vector."""
        if self.kind == "blocks":
            return sum(max(plane.unit // 4, 1) for plane in self.format.planes)
        return 10 if self.kind == "int8" else 4

    @property
    def workgroup_bytes(self) -> int:
        return len(header(self.format))


ROUNDED_INT8, ROUNDED_F16, ROTATED = Operand("int8", F32), Operand("f16", F16), Operand("rotated", F32)


@dataclass(frozen=True)
class LowRank:
    """The term that each row's LoRA adapter adds to a sum."""

    format: Format
    ranks: tuple[int, ...]  # two in a gated matmul
    several: bool  # adapters


@dataclass(frozen=True)
class Epilogue:
    """act(sum + bias) + residual, or act(sum + bias) * (up + up_bias) when `gated`."""

    bias: Format | None = None
    residual: Format | None = None
    activation: str | None = None
    gated: bool = False
    up_bias: Format | None = None
    low_rank: LowRank | None = None

    @property
    def addends(self) -> dict[str, Format]:
        formats = {"bias": self.bias, "up_bias": self.up_bias, "residual": self.residual}
        return {name: format for name, format in formats.items() if format}


@dataclass(frozen=True)
class Form:
    x: Operand
    weights: tuple[Operand, ...]  # two in a gated matmul
    epilogue: Epilogue = Epilogue()
    batch_axes: int = 0
    norm: bool = False  # an RMS norm of x comes first
    experts: bool = False  # the batch axis is experts, and each row of the result names its own
    tail: Operand | None = None  # the weight's last rows, in another format and a buffer of their own
    names: tuple[str, ...] = ("w", "up")  # of the weights' bindings

    @property
    def named_weights(self) -> dict[str, Operand]:
        return dict(zip(self.names, self.weights))

    @property
    def whole_sums(self) -> bool:
        """Whether K cannot be split."""
        return self.norm or self.experts

    def weight_columns(self, count: int) -> list[tuple[str, int]]:
        """Each weight's name with each index below `count`."""
        return [(name, i) for name in self.named_weights for i in range(count)]

    @property
    def quantized(self) -> bool:
        return self.weights[0].kind == "blocks"
