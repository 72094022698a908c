"""The default kernels for a matmul on matrix units, the preferred one first."""

from collections.abc import Iterator
from dataclasses import replace

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.matmul import Matmul
from cera_wgpu.kernels.short_matrix import ShortMatrix
from cera_wgpu.kernels.staged import Matrix
from cera_wgpu.planning import waves
from cera_wgpu.planning.problem import FEW_ROWS, INLINE_ROWS, LARGE_WEIGHT, Problem
from cera_wgpu.runtime.capabilities import DeviceProfile

MANY_ROWS = 1024  # that repay rounding dense weights ahead
HEIGHTS = 128, 160, 96, 80, 64, 48  # of tiles on matrix units


def tiles(problem: Problem, device: DeviceProfile) -> Iterator[Matmul]:
    """The tiles are small enough for several workgroups to share a core."""
    units, form, m = device.matrix, problem.form, problem.m
    assert units

    def matrix(tile: tuple[int, int, int], groups: tuple[int, int, int], prefetch: int = 1) -> Matrix:
        return Matrix(
            form=form,
            split=False,
            tile_m=tile[0],
            tile_n=tile[1] // len(form.weights),
            tile_k=tile[2],
            buffers=1,
            groups_m=groups[0],
            groups_n=groups[1],
            groups_k=groups[2],
            units=units,
            prefetch=prefetch if form.quantized else 1,
        )

    if has_fast_units(device):
        if m <= 16:
            for n, k in _short_tile(problem, device), (32, 128):
                yield matrix((16, n, k), (1, n // 32, 128 // n), 2)
        if m <= 32:
            wide = matrix((32, 128, 64), (1, 4, 1))
            if problem.tiles(wide) >= device.cores * 3 // 2:
                yield wide
            yield matrix((32, 64, 64), (1, 2, 2), 2)
        small, large = matrix((64, 64, 128), (2, 2, 2)), matrix((128, 128, 32), (2, 2, 1))
        if problem.tiles(small) <= device.cores and problem.k < 4096:
            yield small
        if not form.quantized and m >= MANY_ROWS:
            few = problem.tiles(large) < 4 * device.cores
            widths = (128, 160, 64) if waves.is_fitted(device) else (64 if few else 128,)
            prepared = (replace(matrix((128, width, 32), (2, 2, 1)), prepared=True) for width in widths)
            yield from waves.quickest_first(problem, prepared, device)
        if form.quantized and not form.experts and waves.is_fitted(device) and (height := _height(m)) % 64:
            tall = matrix((height, 128, 32), *(((2, 2, 1), 1) if height > 128 else ((1, 4, 1), 2)))
            narrow = matrix((80 if height % 80 == 0 else 48, 64, 64), (1, 2, 2))
            yield from waves.quickest_first(problem, (tall, narrow), device)
        splits_well = problem.k >= 2048 and not 0 < m % 128 <= 64
        fewest = device.cores // (1 if not splits_well else 8 if form.quantized and problem.k >= 8192 else 2)
        if m > 64 and problem.tiles(large) >= fewest:
            if not form.quantized and problem.tiles(large) <= device.cores:
                yield matrix((128, 128, 64), (2, 2, 2))
            yield large
        if not form.quantized:  # whose rows are read in whole cache lines
            yield matrix((64, 64, 64), (2, 2, 1))
        yield matrix((64, 128, 32), (1, 4, 1), 2)
    if not device.cpu:
        yield matrix((32 if m <= 32 else 64, 64, 32), (2, 2, 1))
    yield replace(matrix((32, 32, 32), (2, 2, 1)), tile_n=32)


def _height(m: int) -> int:
    """The rows of the tiles that cover m soonest. Unpacking a tile's weights takes as long as 64 rows."""
    if not 32 < m <= 3 * HEIGHTS[1]:
        return HEIGHTS[0]
    return min(HEIGHTS, key=lambda height: ceil_div(m, height) * (height + 64))


def short(problem: Problem, device: DeviceProfile) -> Iterator[Matmul]:
    """Yields short_matrix where it is faster.

    Up to 16 subgroups share a core, as one workgroup if tiles are few.
    """
    form, m, k, columns = problem.form, problem.m, problem.k, problem.batch * problem.n
    few = columns <= 32 * device.cores and not form.epilogue.gated
    costly = m > FEW_ROWS // 2 and form.weights[0].format.block > 32  # to unpack
    if not (costly or columns * k * len(form.weights) > LARGE_WEIGHT * device.full_grid):
        return
    if m <= INLINE_ROWS and not few:
        return
    splits_well = m > FEW_ROWS // 2 and columns < 24 * device.cores and not _needs_no_split(problem)
    if not device.matrix or splits_well or columns > 256 * device.cores:
        return
    if few:
        tile_n, slices = 32 if columns > 16 * device.cores else 16, 16
    elif columns <= 64 * device.cores:
        tile_n, slices = (32, 8) if form.epilogue.gated else (64, 16)
    else:
        tile_n, slices = 32, 4
    for depth in (2, 1) if few and tile_n == 32 and k > 4096 else (1,):
        yield ShortMatrix(form, False, 8 if m <= 8 else 16, tile_n, slices, depth, few, device.matrix)


def unsplit(problem: Problem, device: DeviceProfile) -> Iterator[Matmul]:
    """Yields short_matrix for 17 to 32 rows, where a K-quant is too small to repay a split of K."""
    form, k, columns = problem.form, problem.k, problem.batch * problem.n
    if not device.matrix or form.epilogue.gated or form.weights[0].format.block == 32:
        return
    if 32 * device.cores < columns <= 64 * device.cores and 2048 <= k <= 3072:
        yield ShortMatrix(form, False, 32, 32, 8, 1, False, device.matrix)
    elif 12 * device.cores < columns <= 16 * device.cores and 2048 <= k <= 4096:
        yield ShortMatrix(form, False, 16, 32, 16, 1, False, device.matrix)


def _short_tile(problem: Problem, device: DeviceProfile) -> tuple[int, int]:
    """The width and depth of a matrix tile of 16 rows. The fewer the tiles, the more each keeps in flight."""
    form = problem.form
    columns = problem.batch * problem.n * len(form.weights)
    if form.experts:
        return 64, 64
    if _needs_no_split(problem):
        if columns <= 64 * device.cores:
            return 32, 256 if columns <= 32 * device.cores else 128
    elif problem.n * problem.k <= 4 * LARGE_WEIGHT * device.full_grid or form.epilogue.gated:
        return 32, 128
    return 64, 128 if form.quantized and 32 * device.full_grid <= columns <= 320 * device.cores else 64


def _needs_no_split(problem: Problem) -> bool:
    """Whether a deep matrix tile is faster than a split of K, with the launch that adds it up."""
    return problem.form.quantized and problem.m <= 16 and problem.k <= 5120


def has_fast_units(device: DeviceProfile) -> bool:
    units = device.matrix
    return bool(units and units.dtype == "f16" and not device.cpu)


def splits(problem: Problem, kernel: Matrix, device: DeviceProfile) -> int:
    """As many as run in one wave, if that repays the launch that adds them up."""
    if has_fast_units(device) and _needs_no_split(problem):
        return 1
    if waves.is_fitted(device) and (kernel.prepared or (kernel.tile_m > 32 and kernel.tile_m % 64)):
        return waves.best_splits(problem, kernel, device)
    resident = min(device.shared_bytes // kernel.workgroup_bytes, 4)
    if kernel.tile_m >= 64 and problem.form.epilogue.gated:
        resident = min(resident, 2)  # for want of registers
    count = max(min(device.cores * resident // problem.tiles(kernel), problem.k // 256), 1)
    return count if problem.k - problem.k // count >= 1024 else 1
