"""The bodies that stage their operands in workgroup memory: register tiles, and matrix units."""

from dataclasses import dataclass
from typing import ClassVar

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.operands import HALVES, INT8, Operand
from cera_wgpu.kernels.product import Product
from cera_wgpu.runtime.capabilities import Capabilities, MatrixUnits


@dataclass(frozen=True)
class Stage:
    """One operand's tile, cut into pieces along K that are dealt out to the threads."""

    name: str
    operand: Operand
    rows: int
    piece: int  # elements
    pieces: int  # in a row of the tile
    turns: int  # pieces a thread

    @property
    def along_k(self) -> bool:
        return self.operand.along_k

    @property
    def pieces_a_fetch(self) -> int:
        return 32 // self.piece if self.operand.kind == "blocks" else 1

    @property
    def fetch(self) -> str:
        return self.name + ("_fetch_octet" if self.piece == 8 and not self.operand.prepared else "_fetch")


@dataclass(frozen=True)
class Staged(Product):
    tile_m: int
    tile_n: int
    tile_k: int
    buffers: int

    pins_loads: ClassVar[bool] = False

    @property
    def tile(self) -> tuple[int, ...]:
        return self.tile_m, self.tile_n, self.tile_k

    def piece(self, operand: Operand) -> int:
        sizes = {"f32": (4, 16), "f16": (8, 32), "int8": (32, 32)}[self.arithmetic]
        return sizes[operand.kind == "blocks"]

    @property
    def stages(self) -> list[Stage]:
        stages = []
        for name, operand in self.operands.items():
            rows, piece = self.tile_m if name == "x" else self.tile_n, self.piece(operand)
            pieces = self.tile_k // piece
            stages.append(Stage(name, operand, rows, piece, pieces, ceil_div(rows * pieces, self.threads)))
        return stages

    def fits(self, device: Capabilities) -> bool:
        return all(self.tile_k % stage.piece == 0 for stage in self.stages) and super().fits(device)


def _in_runs(tile: int, count: int, run: int) -> list[int]:
    return [first + i for first in range(0, tile, tile * run // count) for i in range(run)]


@dataclass(frozen=True)
class Tiled(Staged):
    thread_m: int
    thread_n: int
    int8: bool

    template = "matmul/tiled.wgsl"

    @property
    def arithmetic(self) -> str:
        return "int8" if self.int8 else "f32"

    @property
    def x(self) -> Operand:
        return INT8 if self.int8 else self.form.x

    @property
    def threads(self) -> int:
        return self.tile_m // self.thread_m * (self.tile_n // self.thread_n)

    @property
    def run_m(self) -> int:
        """How many of a thread's rows are neighbours."""
        return 1 if self.int8 else min(self.thread_m, 4)

    @property
    def run_n(self) -> int:
        return 1 if self.int8 else min(self.thread_n, 4)

    @property
    def own_rows(self) -> list[int]:
        """Counted from a thread's first."""
        return _in_runs(self.tile_m, self.thread_m, self.run_m)

    @property
    def own_columns(self) -> list[int]:
        return _in_runs(self.tile_n, self.thread_n, self.run_n)

    @property
    def interleaves(self) -> bool:
        """Whether a thread's run of four in the tile stands for columns eight apart.

        Neighbouring threads then store neighbouring outputs. For a weight that is staged along K, it would
        cost bank conflicts.
        """
        across = self.tile_n // self.thread_n
        return self.run_n == 4 and across % 8 == 0 and not self.form.weights[0].along_k

    @property
    def depth(self) -> int:
        """The elements of a tile along K."""
        return self.tile_k // 16 if self.int8 else self.tile_k

    def pitch(self, stage: Stage) -> int:
        """Padded so that threads that store along K spread over the banks."""
        if not self.int8:
            return stage.rows + 4
        return stage.rows + (max(8 // self.depth, 1) if stage.along_k and stage.pieces > 1 else 0)

    def factors(self, stage: Stage) -> list[str]:
        """The members of a run, other than its bytes, that the int8 product reads."""
        if stage.name == "x":
            return ["scale", "sums"] if any(w.format.offsets for w in self.form.weights) else ["scale"]
        format = stage.operand.format
        members = ("scale", "offset")[: 1 + format.offsets]
        return [f"{member}.{half}" for member in members for half in "xy"[: 1 + format.halves]] + [
            "gain"
        ] * format.wide

    @property
    def workgroup_bytes(self) -> int:
        total = sum((16 if self.int8 else 4) * self.depth * self.pitch(stage) for stage in self.stages)
        if self.int8:
            total += sum(4 * len(self.factors(stage)) * stage.pieces * stage.rows for stage in self.stages)
        return super().workgroup_bytes + self.buffers * total

    def fits(self, device: Capabilities) -> bool:
        return self.thread_m <= self.tile_m and self.thread_n <= self.tile_n and super().fits(device)


@dataclass(frozen=True)
class Matrix(Staged):
    groups_m: int
    groups_n: int
    groups_k: int
    units: MatrixUnits

    template = "matmul/matrix.wgsl"
    pins_loads = True  # its steps are too short, and its workgroups too few, to hide a load otherwise

    @property
    def arithmetic(self) -> str:
        return "f16"

    @property
    def x(self) -> Operand:
        return HALVES

    @property
    def subgroups(self) -> int:
        return self.groups_m * self.groups_n * self.groups_k

    @property
    def threads(self) -> int:
        return self.subgroups * self.units.size

    @property
    def workgroup_bytes(self) -> int:
        tiles = self.buffers * sum(stage.rows for stage in self.stages) * (2 * self.tile_k + 16)
        return super().workgroup_bytes + tiles + 4 * self.subgroups * self.units.m * self.units.n

    def fits(self, device: Capabilities) -> bool:
        groups = self.groups_m, self.groups_n, self.groups_k
        return (
            self.units == device.matrix
            and self.form.weights[0].kind != "patches"
            and all(
                size % (count * unit) == 0 for size, count, unit in zip(self.tile, groups, self.units[:3])
            )
            and super().fits(device)
        )
