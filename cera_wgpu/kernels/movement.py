"""The kernels that move elements and combine them one by one."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from cera_wgpu.formats.table import Format
from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.functions import TABLES, Expression
from cera_wgpu.kernels.operands import Operand


class Access(NamedTuple):
    """How a kernel reaches four elements: as an aligned `vector`, as one `repeated`, or as `scalars`.

    A `counter` has no buffer: its elements are their own addresses.
    """

    format: Format
    kind: Literal["vector", "repeated", "scalars", "counter"]

    @property
    def type(self) -> str:
        return "i32" if self.format.integral else "f32"


@dataclass(frozen=True)
class Map(BuiltIn):
    expression: Expression
    inputs: tuple[Access, ...]
    out: Access
    rank: int
    vectors: int

    template = "lib/map.wgsl"

    @property
    def names(self) -> dict[str, Access]:
        return {f"in{i}": access for i, access in enumerate(self.inputs)}

    @property
    def tables(self) -> tuple[str, ...]:
        return TABLES[: 1 + max(call.function.table for call in self.expression.calls)]

    @property
    def variant(self) -> str:
        if names := [call.function.name for call in self.expression.calls]:
            return "+".join(name for name in names if not name.startswith("to_")) or "convert"
        if not self.inputs:
            return "fill"
        return "copy" if self.inputs[0].format is self.out.format else "convert"


@dataclass(frozen=True)
class Gather(BuiltIn):
    x: Access
    rank: int

    template = "lib/gather.wgsl"


@dataclass(frozen=True)
class CopyPlane(BuiltIn):
    rank: int

    template = "lib/copy_plane.wgsl"


@dataclass(frozen=True)
class Take(BuiltIn):
    w: Operand
    indexed: bool = True  # else it takes every row in turn

    template = "lib/take.wgsl"

    @property
    def workgroup_bytes(self) -> int:
        return self.w.workgroup_bytes
