"""An attention's sizes and formats, and the kernel that it gets when nothing was measured."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from cera_wgpu.kernels.attention import AttentionForm, Decode, MatrixAttention, TiledAttention
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import Preparation
from cera_wgpu.planning.problem import Choice
from cera_wgpu.planning.registers import fitted
from cera_wgpu.runtime.capabilities import DeviceProfile, MatrixUnits

AttentionKernel = Decode | TiledAttention | MatrixAttention
AttentionChoice = Choice[AttentionKernel]

READERS_A_CORE = 256  # threads of the decode kernel that a core holds at once
MOST_SPLITS = 32
SHALLOW = 512  # keys, up to which one workgroup is done sooner than several and their merging
DEEP_WORK = 1 << 14  # for each core: queries times keys, times the queries that read each key
CPU_TILES = 1024  # a workgroup, which keeps its loops under Mesa 22's cap of 65535 trips


@dataclass(frozen=True)
class AttentionProblem:
    """`tokens` queries over at most `depth` keys each. With no `chunks`, they attend one by one."""

    form: AttentionForm
    tokens: int
    chunks: int
    heads: int
    kv_heads: int
    depth: int
    fast: bool
    preparation: Preparation | None = None  # that the kernel has to do itself

    @property
    def ratio(self) -> int:
        return self.heads // self.kv_heads

    def row_tiles(self, kernel: AttentionKernel) -> int:
        """The tiles of one token for Decode, and otherwise those of all, with room for partly empty ones."""
        if isinstance(kernel, Decode):
            return ceil_div(self.ratio, kernel.rows)
        if kernel.apart:
            return self.tokens * ceil_div(self.ratio, kernel.rows)
        return ceil_div(self.tokens * self.ratio, kernel.rows) + self.chunks - 1

    def groups(self, kernel: AttentionKernel) -> int:
        return self.kv_heads * self.row_tiles(kernel) * (self.tokens if isinstance(kernel, Decode) else 1)

    def suits(self, kernel: AttentionKernel, device: DeviceProfile) -> bool:
        """Whether the kernel computes this, in arithmetic that the precision permits, on this device."""
        if isinstance(kernel, Decode):
            serves = kernel.preparation == self.preparation
        else:
            serves = kernel.apart == (not self.chunks) and not self.preparation
        return serves and (self.fast or kernel.arithmetic == "f32") and kernel.fits(device)


def choices(problem: AttentionProblem, device: DeviceProfile) -> Iterator[AttentionChoice]:
    """The kernels that the device can run, the preferred one first."""
    preferred = *_chunked(problem, device), *_single(problem, device)
    for kernel in fitted(preferred, partial(problem.suits, device=device), device):
        yield Choice(kernel, _splits(problem, kernel, device))


def across_heads(problem: AttentionProblem, device: DeviceProfile) -> MatrixAttention | None:
    """The kernel for single tokens whose rows are the heads that share a KV head, where that is faster.

    It cannot write the tokens' keys, so it has to repay a launch that does.
    """
    units, work = device.matrix, problem.tokens * problem.heads * problem.ratio * problem.depth
    if not (units and _is_timed(units)) or problem.ratio < 4 or problem.depth <= SHALLOW:
        return None
    kernel = MatrixAttention(problem.form, False, 1, 4, down=1, keys=64, units=units, apart=True)
    return kernel if work >= DEEP_WORK * device.full_grid and problem.suits(kernel, device) else None


def _is_timed(units: MatrixUnits) -> bool:
    return units == MatrixUnits(16, 16, 16, 32)


def _matrix(
    problem: AttentionProblem, device: DeviceProfile, units: MatrixUnits
) -> Iterator[MatrixAttention]:
    """Two fragments of rows share each load of a key or value. A small problem takes smaller tiles."""
    matrix = partial(MatrixAttention, problem.form, False, units=units)
    wide = problem.depth > SHALLOW and problem.tokens * problem.ratio > 64 * problem.chunks
    if _is_timed(units) and problem.form.heads.size <= 128:
        if wide and problem.form.heads.size <= 96 and device.registers is None:  # a core has room for two
            yield matrix(4, 1, down=2, keys=16)
        if wide:
            yield matrix(4, 2, down=2, keys=32)
        for kernel in matrix(2, 2, down=2, keys=32), matrix(2, 2, down=1, keys=32):
            if problem.depth > SHALLOW or problem.groups(kernel) >= device.full_grid:
                yield kernel
        yield matrix(1, 4, down=1, keys=64)
    for subgroups in (2,) if device.cpu else (8, 4, 2) if wide else (4, 2):
        for keys in 32, 16:
            yield matrix(subgroups, 1, down=max(units.size // 2 // units.m, 1), keys=keys)


def _chunked(problem: AttentionProblem, device: DeviceProfile) -> Iterator[AttentionKernel]:
    form = problem.form
    if not problem.chunks:
        yield from filter(None, [across_heads(problem, device)])
    if not problem.chunks or problem.tokens * problem.ratio // problem.chunks <= 8:
        return
    if device.matrix:
        yield from _matrix(problem, device, device.matrix)
    if not device.cpu:
        for tile_rows, keys in (32, 64), (32, 32), (16, 32), (8, 32):
            tiled = TiledAttention(form, False, rows=tile_rows, keys=keys, unroll=4)
            # The widest is for a core that has room for a second workgroup, or for where it was timed.
            if keys == 32 or 2 * tiled.workgroup_bytes <= device.shared_bytes or not device.registers:
                yield tiled


def _single(problem: AttentionProblem, device: DeviceProfile) -> Iterator[AttentionKernel]:
    form, heads = problem.form, problem.form.heads
    rows = ceil_div(problem.ratio, ceil_div(problem.ratio, 7))
    if not device.cpu:
        queries = problem.tokens * problem.heads
        if (
            queries * max(problem.depth, SHALLOW)
            <= (4 if problem.depth <= SHALLOW else 1) * device.full_grid * SHALLOW
        ):
            rows = 1  # each head reads the keys again, and in exchange the work is spread
        unroll = max(min((128 if heads.dtype == "f32" else 256) // heads.pitch, 2), 1)
        unroll = 1 if problem.depth <= SHALLOW else unroll
        widest = 256 if rows == 1 and queries <= device.full_grid else 128
        for width in widest, widest // 2:
            yield Decode(form, False, rows=rows, width=width, unroll=unroll, preparation=problem.preparation)
    for fewer in rows, 1:
        yield Decode(form, False, rows=fewer, width=64, unroll=1, preparation=problem.preparation)


def _splits(problem: AttentionProblem, kernel: AttentionKernel, device: DeviceProfile) -> int:
    tiles = ceil_div(problem.depth, kernel.keys)
    if device.cpu:
        return ceil_div(tiles, CPU_TILES)
    if problem.depth <= SHALLOW:
        return 1
    if isinstance(kernel, Decode):
        busy, most = (
            READERS_A_CORE * device.full_grid * (2 if kernel.rows <= 2 else 1) // kernel.threads,
            tiles,
        )
    elif kernel.apart:
        busy, most = device.cores * max(device.shared_bytes // kernel.workgroup_bytes, 1), tiles // 4
    else:
        busy, most = device.full_grid * (1 if kernel.threads > 128 else 2), tiles // 4
    cap = MOST_SPLITS * (2 if isinstance(kernel, MatrixAttention) and kernel.apart else 1)
    return max(min(busy // problem.groups(kernel), cap, most), 1)
