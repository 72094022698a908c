"""The choice and the launch of a kernel for latent attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import gcd

from cera_wgpu.errors import LimitError
from cera_wgpu.kernels.attention import Combine
from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.cache import Heads
from cera_wgpu.kernels.latent import LatentAttention, MatrixLatent, PlainLatent
from cera_wgpu.planning.builder import Bindings, Builder, Parameters
from cera_wgpu.planning.registers import fitted
from cera_wgpu.runtime.capabilities import DeviceProfile

SHALLOW = 512  # keys, up to which one workgroup is done sooner than several and their merging
MOST_SPLITS = 64
CPU_TILES = 1024  # a workgroup, which keeps its loops under Mesa 22's cap of 65535 trips


@dataclass(frozen=True)
class LatentProblem:
    """`tokens` tokens of `heads` queries, over at most `depth` cached rows each."""

    row: Heads
    rank: int
    tokens: int
    heads: int
    depth: int
    fast: bool


def attend(plan: Builder, problem: LatentProblem, bindings: Bindings, parameters: Parameters) -> None:
    """Launches the first of the preferred kernels that fits, and merges its parts if it is split."""
    device, queries = plan.device, problem.tokens * problem.heads
    kernel = next(fitted(_preferred(problem, device), lambda kernel: kernel.fits(device), device), None)
    if kernel is None:
        raise LimitError(
            f"no kernel for latent attention over {problem.row.size} values fits {device.threads} threads "
            f"and {device.workgroup_bytes} bytes a workgroup"
        )
    row_tiles, part_bytes = ceil_div(problem.heads, kernel.rows), 4 * queries * (problem.rank + 4)
    splits = _splits(problem, kernel, problem.tokens * row_tiles, device)
    splits = max(min(splits, device.binding_bytes // part_bytes), 1)
    kernel, parameters = replace(kernel, split=splits > 1), {**parameters, "splits": splits}
    if kernel.split:
        bindings = {**bindings, "partials": plan.scratch(splits * part_bytes)}
    groups, work = problem.tokens * row_tiles * splits, 2 * queries * problem.depth * problem.rank
    plan.launch(kernel, groups, bindings, parameters | {"row_tiles": row_tiles}, work=work)
    if kernel.split:
        combine = Combine(form=kernel.form, unroll=1 if device.cpu else 8)
        plan.launch_each(combine, queries * problem.rank // 4, bindings, parameters)


def _preferred(problem: LatentProblem, device: DeviceProfile) -> Iterator[LatentAttention]:
    row, rank = problem.row, problem.rank
    unrolls = (1,) if device.cpu or row.dtype == "f32" else (2, 1)
    # While each head can have a core, reading the cache again for each costs less than a second launch.
    spread = problem.depth <= SHALLOW and problem.tokens * problem.heads <= device.full_grid
    if spread and not device.cpu:
        for width, unroll in product((512, 256), unrolls):
            yield PlainLatent(row, rank, rows=1, split=False, width=width, unroll=unroll)
    if problem.fast and device.matrix:
        subgroups, many = gcd(rank // 16, 8), problem.tokens * problem.heads > 16 * device.full_grid
        for rows in (32, 16) if many and not 0 < problem.heads % 32 <= 16 else (16,):
            yield MatrixLatent(row, rank, rows=rows, split=False, subgroups=subgroups, units=device.matrix)
    for rows, unroll in product((4, 2, 1), unrolls):
        yield PlainLatent(row, rank, rows=rows, split=False, width=128, unroll=unroll)


def _splits(problem: LatentProblem, kernel: LatentAttention, groups: int, device: DeviceProfile) -> int:
    tiles = ceil_div(problem.depth, kernel.keys)
    if device.cpu:
        return ceil_div(tiles, CPU_TILES)
    if kernel.rows == 1 and problem.depth <= SHALLOW:
        return 1
    resident = min(max(device.shared_bytes // kernel.workgroup_bytes, 1), 3)
    return min(resident * device.full_grid // groups, MOST_SPLITS, tiles // 4)
