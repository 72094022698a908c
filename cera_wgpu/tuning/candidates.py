"""The choices that a search starts from, and those next to one that it has found."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.matmul import Direct, Matmul
from cera_wgpu.kernels.staged import Matrix, Staged, Tiled
from cera_wgpu.planning import defaults, space
from cera_wgpu.planning.problem import Choice, Problem
from cera_wgpu.runtime.capabilities import DeviceProfile

# Settings that move together (+) or against each other (-), keeping a workgroup's size or a thread's work.
_PAIRS = (
    ("slices", "lanes", -1),
    ("slices", "unroll", -1),
    ("tile_m", "tile_n", -1),
    ("tile_m", "thread_m", 1),
    ("tile_n", "thread_n", 1),
    ("thread_m", "thread_n", -1),
    ("tile_m", "groups_m", 1),
    ("tile_n", "groups_n", 1),
    ("tile_k", "groups_k", 1),
    ("groups_m", "groups_n", -1),
)


def seeds(problem: Problem, device: DeviceProfile) -> Iterator[Choice]:
    """The default, what it would fall back to, and the kernels that are the default at nearby sizes."""
    yield from defaults.choices(problem, device)
    others: list[Matmul] = [Direct(problem.form, False, 4)] if problem.m <= 32 else []
    if problem.m <= 4 * defaults.FEW_ROWS:
        others += defaults.few_rows(replace(problem, m=min(problem.m, defaults.FEW_ROWS)), device)
    yield from (Choice(kernel) for kernel in others if problem.suits(kernel, device))


def neighbours(
    choice: Choice, problem: Problem, device: DeviceProfile, routes: Sequence[str]
) -> Iterator[Choice]:
    """Those that need no compiling come first."""
    kernel = choice.kernel
    if kernel.tile and not problem.form.whole_sums:
        for splits in 2 * choice.splits, choice.splits // 2, 1:
            if 0 < splits <= ceil_div(problem.k, kernel.tile[2]):
                yield replace(choice, splits=splits)
    yield from (replace(choice, route=route) for route in routes)
    allowed, settings = space.SETTINGS[type(kernel)], space.settings_of(kernel)
    moves = [{name: 1} for name in allowed]
    moves += [{first: 1, second: sign} for first, second, sign in _PAIRS if {first, second} <= allowed.keys()]
    for move in moves:
        for direction in 1, -1:
            places = {name: allowed[name].index(settings[name]) + direction * move[name] for name in move}
            if all(0 <= place < len(allowed[name]) for name, place in places.items()):
                changed = {name: allowed[name][place] for name, place in places.items()}
                other = space.build(type(kernel), settings | changed, problem.form, device)
                if problem.suits(other, device) and worth_compiling(other, problem, device):
                    yield replace(choice, kernel=other)


def worth_compiling(kernel: Matmul, problem: Problem, device: DeviceProfile) -> bool:
    """Kernels are unrolled. One that outgrows the registers is slow, and can take minutes to compile."""
    weights, room = len(problem.form.weights), 1 if device.cpu else 2
    if isinstance(kernel, FewRow):
        sums = kernel.rows * kernel.columns * weights
        return kernel.rows < 2 * problem.m and sums * kernel.unroll <= 32 * room and kernel.threads >= 8
    if not isinstance(kernel, Staged):
        return True
    sums = kernel.tile_m * kernel.tile_n * weights // kernel.threads
    if isinstance(kernel, Matrix):
        sums *= kernel.groups_k
    if isinstance(kernel, Tiled) and sums * kernel.depth > 1024 * room:
        return False
    return sums <= 64 * room and sum(stage.turns for stage in kernel.stages) <= 8 * room
