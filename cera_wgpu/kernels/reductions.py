"""The kernels that reduce an axis, or each window of an image."""

from dataclasses import dataclass

from cera_wgpu.kernels.base import BuiltIn
from cera_wgpu.kernels.functions import Function
from cera_wgpu.kernels.movement import Access


@dataclass(frozen=True)
class ReduceAxis(BuiltIn):
    function: Function  # combines two values
    x: Access
    rank: int  # of the axes that are kept
    rows: bool
    unroll: int  # 1 or 4
    width: int

    template = "lib/reduce_axis.wgsl"

    @property
    def variant(self) -> str:
        return f"reduce_{self.function.name}"

    @property
    def outputs(self) -> int:
        """How many a thread works on."""
        return 4 if self.x.kind == "vector" and not self.rows else 1

    @property
    def threads(self) -> int:
        return self.width

    @property
    def workgroup_bytes(self) -> int:
        return 4 * self.outputs * self.threads


@dataclass(frozen=True)
class FoldAxis(BuiltIn):
    fold: str  # argmax, argmin, var, std, any, all or count_nonzero
    x: Access | None  # None if it reads the states that an earlier launch left
    last: bool  # it writes results, and not states
    rank: int
    rows: bool
    unroll: int  # 1 or 4, or along rows up to 8
    width: int

    template = "lib/fold_axis.wgsl"

    @property
    def variant(self) -> str:
        return f"reduce_{self.fold}"

    @property
    def outputs(self) -> int:
        return 4 if self.x and self.x.kind == "vector" and not self.rows else 1

    @property
    def threads(self) -> int:
        return self.width

    @property
    def workgroup_bytes(self) -> int:
        return 16 * self.threads


@dataclass(frozen=True)
class Scan(BuiltIn):
    function: Function
    x: Access
    out: Access
    rank: int  # of the other axes
    started: bool
    staged: bool  # results pass through workgroup memory, so that neighbours store neighbours
    width: int

    template = "lib/scan.wgsl"

    @property
    def variant(self) -> str:
        return f"cumulative_{self.function.name}"

    @property
    def threads(self) -> int:
        return self.width

    @property
    def workgroup_bytes(self) -> int:
        return (40 if self.staged else 4) * self.threads


@dataclass(frozen=True)
class Unfold(BuiltIn):
    x: Access
    rank: int

    template = "nn/unfold.wgsl"


@dataclass(frozen=True)
class Pool(Unfold):
    function: Function
    window: tuple[int, int]

    template = "nn/pool.wgsl"
