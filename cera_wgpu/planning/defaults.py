"""The kernel that a matmul gets when nothing was measured on the device."""

from collections.abc import Iterator
from functools import partial
from math import ceil, sqrt

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.few_row import FewRow, Rounding
from cera_wgpu.kernels.matmul import Direct, Matmul, Tiny
from cera_wgpu.kernels.operands import Form
from cera_wgpu.kernels.short_matrix import ShortMatrix
from cera_wgpu.kernels.staged import Matrix, Tiled
from cera_wgpu.planning import matrix_defaults
from cera_wgpu.planning.problem import FEW_ROWS, INLINE_ROWS, LARGE_WEIGHT, Choice, Problem
from cera_wgpu.planning.registers import fitted
from cera_wgpu.runtime.capabilities import DeviceProfile

# These are for each core, so that they grow with the GPU.
READERS = 1024  # threads that keep the memory busy
BRIEF = 1 << 20  # multiplications that take as long as a few launches


def choose(problem: Problem, device: DeviceProfile) -> Choice[Matmul] | None:
    """The first of the preferred kernels that the device can run."""
    return next(choices(problem, device), None)


def choices(problem: Problem, device: DeviceProfile) -> Iterator[Choice[Matmul]]:
    for kernel in fitted(_preferred(problem, device), partial(problem.suits, device=device), device):
        yield Choice(kernel, _splits(problem, kernel, device))


def rows_an_expert(pairs: int, experts: int) -> int:
    """The rows to choose a kernel for, which most experts get no more than. With 1, pairs go unsorted."""
    if pairs <= max(experts // 4, 8):
        return 1
    mean = pairs / experts
    return max(ceil(mean + sqrt(mean) * (mean > 4)), 2)


def _rounded_up(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _preferred(problem: Problem, device: DeviceProfile) -> Iterator[Matmul]:
    form, m, n, k = problem.form, problem.m, problem.n, problem.k
    if form.quantized and 4 < m <= 2 * FEW_ROWS and device.lockstep:
        yield from (matrix_defaults.short if m <= FEW_ROWS else matrix_defaults.unsplit)(problem, device)
    if form.quantized and not device.cpu and _is_brief(problem, device):
        yield _few_quantized_rows(problem, device, min(m, 4), "inline")
    if (
        form.quantized
        and m > FEW_ROWS // (4 if form.experts else 2)
        and matrix_defaults.has_fast_units(device)
    ):
        yield from matrix_defaults.tiles(problem, device)
    if form.weights[0].kind == "patches":
        if m < 8 or k < 16:
            yield Direct(form, False, 4)
    elif not form.quantized and not form.experts and (k <= 8 or (m * n <= 256 and k <= 64)):
        yield Tiny(form, False)
    elif _is_narrow(problem, device):
        yield FewRow(form, False, 4, 1, 2, 128, 4, "none")
    elif m <= (FEW_ROWS if form.quantized or device.cpu or n < 64 else FEW_ROWS // 2):
        if m > FEW_ROWS // 2 and (n * k > LARGE_WEIGHT * device.full_grid or form.experts) and not device.cpu:
            yield _tiled(form, FEW_ROWS, 64, 128, 2, 4, True)
        yield from few_rows(problem, device)
    if device.matrix:
        yield from matrix_defaults.tiles(problem, device)
    yield from _tiles(problem, device)


def _is_brief(problem: Problem, device: DeviceProfile) -> bool:
    """Whether the matmul is too short to repay a separate launch that quantizes x to int8.

    The few_row kernel then quantizes x itself, 4 rows at a time.
    """
    if problem.m == 5 and problem.batch * problem.n > 8 * device.cores and not problem.form.experts:
        return False  # a second pass for the fifth row would find no idle cores
    work = problem.batch * problem.m * problem.n * problem.k * len(problem.form.weights)
    unrivalled = FEW_ROWS // 2 if matrix_defaults.has_fast_units(device) else FEW_ROWS
    return 2 < problem.m <= 4 * FEW_ROWS and work <= BRIEF * device.full_grid * (
        2 if problem.m <= unrivalled else 1
    )


def _is_narrow(problem: Problem, device: DeviceProfile) -> bool:
    """Whether a dense product has too few outputs for tiles, as the router of an expert model has."""
    form, outputs = problem.form, problem.batch * problem.m * problem.n
    if device.cpu or form.quantized or form.experts or not form.weights[0].along_k:
        return False
    return (
        (2 if problem.n <= 256 else FEW_ROWS // 2) < problem.m <= 4 * FEW_ROWS
        and outputs <= 64 * device.full_grid
        and 1024 <= problem.k <= 8192
    )


def few_rows(problem: Problem, device: DeviceProfile) -> Iterator[Matmul]:
    form, rows = problem.form, _rounded_up(problem.m)
    if problem.m in (3, 5, 6) and form.quantized and not form.experts and not device.cpu:  # as drafts have
        rows = problem.m
    roundings: tuple[Rounding, ...] = ("inline", "before", "none")
    for rounding in roundings:
        if rounding == "inline" and rows > (1 if device.cpu else INLINE_ROWS):
            continue
        if device.cpu:
            yield FewRow(form, False, rows, 8, 1, 4, 1, rounding)
        elif form.quantized:
            yield _few_quantized_rows(problem, device, rows, rounding)
        elif form.weights[0].along_k:
            slices = min(_rounded_up(ceil_div(problem.k, 16)), 128 if rows == 1 else 64)
            columns, unroll = (2, 4) if rows <= 2 else (4, 2 if rows == 4 else 1)
            yield FewRow(form, False, rows, 128 // slices, columns, slices, unroll, rounding)
        else:
            yield FewRow(form, False, rows, 32, 1, 8, 2 if rows <= 2 else 1, rounding)
    yield FewRow(form, False, rows, 8, 1, 4, 1, "none")


def _few_quantized_rows(problem: Problem, device: DeviceProfile, rows: int, rounding: Rounding) -> FewRow:
    """The fewer rows the weight has, the more threads share each."""
    form, runs, passes = problem.form, problem.k // 32, ceil_div(problem.m, rows)
    outputs = problem.batch * problem.n * passes
    rounds_several = rounding == "inline" and rows >= 3
    columns = (
        2
        if (outputs >= 32 * device.full_grid or passes > 1 or rounds_several) and not form.epilogue.gated
        else 1
    )
    slices = _rounded_up(READERS * device.full_grid * columns // outputs + 1) // 2
    slices = max(slices, 32 if rows == FEW_ROWS or rounding == "none" else 8 if form.experts else 16)
    most = 32 if rows == FEW_ROWS or device.workgroup_bytes < 32 << 10 else 64
    slices = min(slices, most, _rounded_up(runs), device.threads // 8)
    wide = rounds_several or (rounding == "before" and 4 < rows <= 8)
    if wide:  # x costs more to load than a weight
        columns = 2 if rounds_several and outputs <= 16 * device.cores else 4 // len(form.weights)
    if rounds_several and (columns, slices) == (4, 32) and form.weights[0].format.block > 32:
        columns, slices = 2, 16  # a K-quant's four columns leave a core registers for one workgroup
    if form.experts and rows <= 2 and outputs > 128 * device.full_grid:  # of many small workgroups, fewer do
        columns, slices = 4 // len(form.weights), min(slices, 8 if runs > 32 else 4)
        return FewRow(form, False, rows, 8, columns, max(slices, 1), 1, rounding, runs > slices)
    paired = rows == FEW_ROWS or (rows == 1 and (rounding != "inline" or form.epilogue.gated))
    unroll = 2 if paired and slices < 64 and runs % (2 * slices) == 0 else 1
    ahead = (rows <= 4 or wide) and unroll == 1 and runs > slices
    if rounds_several and rows < 6 and slices == 64:  # which is slower with loads ahead
        ahead = False
    return FewRow(form, False, rows, 8, columns, max(slices, 1), unroll, rounding, ahead)


def _tiled(form: Form, m: int, n: int, k: int, thread_m: int, thread_n: int, int8: bool) -> Tiled:
    """The two weights of a gated matmul share the tile's columns."""
    gated = len(form.weights)
    return Tiled(form, False, m, n // gated, k, 1, thread_m, thread_n // gated, int8)


def _tiles(problem: Problem, device: DeviceProfile) -> Iterator[Matmul]:
    form, m = problem.form, problem.m
    tiled = partial(_tiled, form)
    if not device.cpu:
        if (
            32 < m <= 64
            and problem.batch * problem.n * problem.k <= 2 * LARGE_WEIGHT * device.full_grid
            and not form.epilogue.gated
        ):
            yield tiled(32, 32, 128, 4, 2, True)
        square = tiled(64, 64, 64, 8, 4, True)
        if m > 32 and problem.tiles(square) >= (2 * device.full_grid if m > 64 else device.full_grid // 4):
            yield square
        yield tiled(32, 64, 128, 4, 4, True)
    yield tiled(32, 32, 32, 4, 4, True)
    if not device.cpu:
        if m <= 32:
            yield tiled(32, 64, 32, 4, 4, False)
        large = tiled(64 if form.quantized else 128, 128, 16, 8, 8, False)
        if m >= large.tile_m and problem.tiles(large) >= 2 * device.full_grid and problem.k >= 1024:
            yield large
        yield tiled(64, 64, 16, 8, 4, False)
    yield tiled(32, 32, 16, 4, 4, False)


def _splits(problem: Problem, kernel: Matmul, device: DeviceProfile) -> int:
    if device.cpu or not kernel.tile or isinstance(kernel, ShortMatrix):
        return 1
    if isinstance(kernel, FewRow) and _is_narrow(problem, device):
        return 1
    busy, shortest = 2 * device.full_grid, 512
    if isinstance(kernel, FewRow) and problem.form.quantized:  # whose workgroups grow where they are few
        busy, shortest = device.full_grid, 4 * kernel.tile_k
    elif isinstance(kernel, Tiled):
        busy *= 4 if problem.m <= 64 else 2
    elif isinstance(kernel, Matrix):
        return matrix_defaults.splits(problem, kernel, device)
    return max(min(busy // problem.tiles(kernel), problem.k // shortest), 1)
