"""The matmul kernels that stage their operands in shared memory: register tiles, and matrix units."""

from dataclasses import dataclass
from functools import cached_property

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.matmul import Matmul
from cera_wgpu.kernels.operands import ROTATED, ROUNDED_F16, ROUNDED_INT8, Operand
from cera_wgpu.runtime.capabilities import DeviceProfile, MatrixUnits


@dataclass(frozen=True)
class Stage:
    """One operand's tile, cut along K into chunks that are dealt out to the threads."""

    name: str
    operand: Operand
    rows: int
    chunk: int  # elements
    chunks: int  # in a row of the tile
    turns: int  # chunks a thread

    @property
    def size(self) -> int:
        return self.rows * self.chunks

    @property
    def along_k(self) -> bool:
        return self.operand.along_k

    @property
    def chunks_a_fetch(self) -> int:
        return 32 // self.chunk if self.operand.kind == "blocks" else 1

    @property
    def _two_fetches(self) -> bool:
        return self.chunk == 8 and not self.operand.prepared

    @property
    def registers(self) -> int:
        return self.operand.registers * (1 + self._two_fetches)

    @property
    def fetch(self) -> str:
        return self.name + ("_fetch_octet" if self._two_fetches else "_fetch")

    @property
    def raw_type(self) -> str:
        return f"array<{self.name}_Raw, 2>" if self._two_fetches else f"{self.name}_Raw"


@dataclass(frozen=True)
class Staged(Matmul):
    tile_m: int
    tile_n: int
    tile_k: int
    buffers: int

    @property
    def tile(self) -> tuple[int, ...]:
        return self.tile_m, self.tile_n, self.tile_k

    def chunk(self, operand: Operand) -> int:
        sizes = {"f32": (4, 16), "f16": (8, 32), "int8": (32, 32), "i8": (16, 16)}[self.arithmetic]
        return sizes[operand.kind == "blocks"]

    @cached_property
    def stages(self) -> list[Stage]:
        stages = []
        for name, operand in self.operands.items():
            rows, chunk = self.tile_m if name == "x" else self.tile_n, self.chunk(operand)
            chunks = self.tile_k // chunk
            stages.append(Stage(name, operand, rows, chunk, chunks, ceil_div(rows * chunks, self.threads)))
        return stages

    @property
    def turns(self) -> list[tuple[Stage, int]]:
        return [(stage, i) for stage in self.stages for i in range(stage.turns)]

    def staging_registers(self, tiles: int = 1) -> int:
        """What a thread holds of the tiles that it loads ahead, with their addresses."""
        return sum(stage.turns * (tiles * stage.registers + 4) for stage in self.stages)

    def fits(self, device: DeviceProfile) -> bool:
        return all(self.tile_k % stage.chunk == 0 for stage in self.stages) and super().fits(device)


def _in_groups(tile: int, count: int, group: int) -> list[int]:
    return [first + i for first in range(0, tile, tile * group // count) for i in range(group)]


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
        return ROUNDED_INT8 if self.int8 else self.form.x

    @property
    def threads(self) -> int:
        return self.tile_m // self.thread_m * (self.tile_n // self.thread_n)

    @property
    def adjacent_m(self) -> int:
        """How many of a thread's rows are neighbours."""
        return 1 if self.int8 else min(self.thread_m, 4)

    @property
    def adjacent_n(self) -> int:
        return 1 if self.int8 else min(self.thread_n, 4)

    @property
    def own_rows(self) -> list[int]:
        """Counted from a thread's first."""
        return _in_groups(self.tile_m, self.thread_m, self.adjacent_m)

    @property
    def own_columns(self) -> list[int]:
        return _in_groups(self.tile_n, self.thread_n, self.adjacent_n)

    @property
    def interleaves(self) -> bool:
        """Whether a thread's four neighbours in the tile stand for columns eight apart.

        Neighbouring threads then store neighbouring outputs. For a weight that is staged along K, it would
        cost bank conflicts.
        """
        across = self.tile_n // self.thread_n
        return self.adjacent_n == 4 and across % 8 == 0 and not self.form.weights[0].along_k

    @property
    def depth(self) -> int:
        """The elements of a tile along K."""
        return self.tile_k // 16 if self.int8 else self.tile_k

    def pitch(self, stage: Stage) -> int:
        """Padded so that threads that store along K spread over the banks."""
        if not self.int8:
            return stage.rows + 4
        return stage.rows + (max(8 // self.depth, 1) if stage.along_k and stage.chunks > 1 else 0)

    def factors(self, stage: Stage) -> list[str]:
        """The members of a Run, other than its bytes, that the int8 kernel reads."""
        if stage.name == "x":
            return ["scale", "sums"] if any(w.format.offsets for w in self.form.weights) else ["scale"]
        format = stage.operand.format
        members = ("scale", "offset")[: 1 + format.offsets]
        return [f"{member}.{half}" for member in members for half in "xy"[: 1 + format.two_scales]] + [
            "gain"
        ] * format.wide

    @property
    def workgroup_bytes(self) -> int:
        total = sum((16 if self.int8 else 4) * self.depth * self.pitch(stage) for stage in self.stages)
        if self.int8:
            total += sum(4 * len(self.factors(stage)) * stage.size for stage in self.stages)
        return super().workgroup_bytes + self.buffers * total

    @property
    def registers(self) -> int:
        columns = self.thread_n * len(self.form.weights)
        format = self.form.weights[0].format
        run = 11 + format.two_scales * (1 + format.offsets)  # 32 bytes, and their scales
        operands = run * (columns + 1) if self.int8 else columns + self.thread_m + 4 * format.quantized
        rest = 18 + 2 * len(self.form.weights) + 2 * (self.int8 and format.two_scales)
        return rest + self.thread_m * columns + operands + self.staging_registers()

    def fits(self, device: DeviceProfile) -> bool:
        return self.thread_m <= self.tile_m and self.thread_n <= self.tile_n and super().fits(device)


@dataclass(frozen=True)
class Matrix(Staged):
    groups_m: int
    groups_n: int
    groups_k: int
    units: MatrixUnits
    prefetch: int = 1
    prepared: bool = False  # dense weights are rounded ahead as x is, which many rows repay
    quads: bool = False  # outputs are finished and stored four at a time

    template = "matmul/matrix.wgsl"

    @property
    def arithmetic(self) -> str:
        return self.units.dtype

    @property
    def x(self) -> Operand:
        return {"f16": ROUNDED_F16, "i8": ROTATED}.get(self.arithmetic, self.form.x)

    @property
    def operands(self) -> dict[str, Operand]:
        named = super().operands
        return dict.fromkeys(named, self.x) if self.prepared or self.x is ROTATED else named

    @property
    def subgroups(self) -> int:
        return self.groups_m * self.groups_n * self.groups_k

    @property
    def threads(self) -> int:
        return self.subgroups * self.units.size

    def chunk(self, operand: Operand) -> int:
        """Threads share a block's 32 weights in pairs if there would be too few to go round."""
        idle = operand.kind == "blocks" and self.tile_n * self.tile_k < 32 * self.threads
        return 16 if idle else super().chunk(operand)

    @property
    def vector(self) -> int:
        """The elements in 16 bytes, the unit in which shared memory is laid out."""
        return {"f32": 4, "f16": 8, "i8": 16}[self.arithmetic]

    @property
    def pitch(self) -> int:
        return self.tile_k // self.vector + 1

    def first_row(self, stage: Stage) -> int:
        return sum(earlier.rows for earlier in self.stages[: self.stages.index(stage)])

    @property
    def buffer_vectors(self) -> int:
        return sum(stage.rows for stage in self.stages) * self.pitch

    @property
    def slots_a_vector(self) -> int:
        """The elements of the shared array in a vector. A fragment has to start at one."""
        return 4 if self.arithmetic == "f32" else ceil_div(self.vector, self.units.k)

    @property
    def steps_along_k(self) -> int:
        """A subgroup's fragments in a row of the tile."""
        return self.tile_k // self.groups_k // self.units.k

    @property
    def columns(self) -> list[int]:
        """The same across the weights' tiles, which lie side by side."""
        own = range(0, self.tile_n // self.groups_n, self.units.n)
        return [i * self.tile_n + column for i in range(len(self.form.weights)) for column in own]

    @property
    def strip_rows(self) -> int:
        """The rows of one fragment from each subgroup."""
        return self.groups_m * self.units.m

    @property
    def down(self) -> int:
        return self.tile_m // self.strip_rows

    @property
    def strip_pitch(self) -> int:
        return len(self.form.weights) * self.tile_n // 4 + 2

    @property
    def stores(self) -> int:
        """The outputs, or the quads of them, that a thread finishes at a time."""
        if self.quads:
            return min(ceil_div(self.strip_rows * self.tile_n, 4 * self.threads), 4)
        return min(ceil_div(self.strip_rows * self.tile_n, self.threads), max(8, self.tile_n // self.threads))

    @property
    def vectors(self) -> int:
        return max(self.buffers * self.buffer_vectors, self.groups_k * self.strip_rows * self.strip_pitch)

    @property
    def workgroup_bytes(self) -> int:
        return super().workgroup_bytes + 16 * self.vectors

    @property
    def registers(self) -> int:
        sums = self.down * len(self.columns) * self.units.m * self.units.n // self.units.size
        # Where every thread unpacks weights, compilers interleave that with the multiplying.
        unpacked = 10 * (self.stages[-1].size >= self.threads) + 24 * (self.prefetch - 1)
        return 32 + sums + unpacked + self.staging_registers(2 * self.prefetch - 1)

    @property
    def fragments(self) -> int:
        return (len(self.columns) + self.down) * min(self.steps_along_k, 2)

    @property
    def bindings(self) -> int:
        operands = len(self.bound_operands) * (1 + self.x.prepared)  # with their shifts
        addends = len(self.form.epilogue.addends) + 2 * bool(self.form.epilogue.low_rank)
        return operands + addends + self.form.experts + 1

    def fits(self, device: DeviceProfile) -> bool:
        groups = self.groups_m, self.groups_n, self.groups_k
        return (
            self.units in (device.matrix, device.int8_matrix)
            and self.tile_k % (4 * self.vector) == 0
            and self.form.weights[0].kind != "patches"
            and not (self.prepared and (self.form.quantized or self.form.batch_axes or not self.x.patched))
            and all(size % (n * unit) == 0 for size, n, unit in zip(self.tile, groups, self.units[:3]))
            and self.bindings <= device.storage_buffers
            and super().fits(device)
        )
