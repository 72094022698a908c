"""The kernel that a product gets when nothing was measured on the device."""

from collections.abc import Iterator

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.few_row import FewRow, Rounding
from cera_wgpu.kernels.product import Direct, Product, Tiny
from cera_wgpu.kernels.staged import Matrix, Tiled
from cera_wgpu.planning.problem import Choice, Problem
from cera_wgpu.runtime.capabilities import Capabilities

FEW_ROWS = 16
SHORTEST_INT8 = 256  # over fewer blocks, rounding errors do not even out enough to keep the promised bound
BUSY = 256  # workgroups that fill a large GPU


def choose(problem: Problem, device: Capabilities) -> Choice | None:
    """The first of the preferred kernels that the device can run."""
    for kernel in _preferred(problem, device):
        if problem.allows(kernel, device) and (kernel.arithmetic != "int8" or problem.k >= SHORTEST_INT8):
            return Choice(kernel, _splits(problem, kernel, device))
    return None


def row_class(m: int) -> int:
    return min(1 << (m - 1).bit_length(), FEW_ROWS)


def _preferred(problem: Problem, device: Capabilities) -> Iterator[Product]:
    form, m, n, k = problem.form, problem.m, problem.n, problem.k
    if form.weights[0].kind == "patches":
        if m < 8 or k < 16:
            yield Direct(form, False, 4)
    elif not form.quantized and (k <= 8 or (m * n <= 256 and k <= 64)):
        yield Tiny(form, False)
    elif m <= FEW_ROWS:
        yield from _few_rows(problem, device)
    if device.matrix:
        yield from _matrix(problem, device)
    yield from _tiles(problem, device)


def _few_rows(problem: Problem, device: Capabilities) -> Iterator[Product]:
    form, rows = problem.form, row_class(problem.m)
    roundings: tuple[Rounding, ...] = ("inline", "before", "none")
    for rounding in roundings:
        if device.cpu:
            yield FewRow(form, False, rows, 8, 1, 4, 1, rounding)
        elif not form.quantized:
            lanes = 2 if form.weights[0].along_k else 32
            yield FewRow(form, False, rows, lanes, 2, 128 // lanes, 2, rounding)
        elif rows == 1:
            yield FewRow(form, False, 1, 8, 1, 32, 2, rounding)
        else:
            yield FewRow(form, False, rows, 8, 2, 16, 1, rounding)
    yield FewRow(form, False, rows, 8, 1, 4, 1, "none")


def _matrix(problem: Problem, device: Capabilities) -> Iterator[Product]:
    assert device.matrix
    form = problem.form
    if not device.cpu:
        yield Matrix(form, False, 128, 128 // len(form.weights), 64, 1, 2, 4, 1, device.matrix)
    yield Matrix(form, False, 32, 32, 32, 1, 2, 2, 1, device.matrix)


def _tiles(problem: Problem, device: Capabilities) -> Iterator[Product]:
    form, gated = problem.form, len(problem.form.weights)
    for int8, tile_k in ((True, 32), (False, 16)):
        if not device.cpu:
            if problem.m > 64:
                yield Tiled(form, False, 128, 128 // gated, tile_k, 1, 8, 8 // gated, int8)
            yield Tiled(form, False, 64, 64, tile_k, 1, 4, 4, int8)
        yield Tiled(form, False, 32, 32 // gated, tile_k, 1, 4, 4 // gated, int8)


def _splits(problem: Problem, kernel: Product, device: Capabilities) -> int:
    if device.cpu or not kernel.tile:
        return 1
    return max(min(BUSY // problem.tiles(kernel), ceil_div(problem.k, 8 * kernel.tile[2])), 1)
