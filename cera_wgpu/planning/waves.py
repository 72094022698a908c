"""Estimates how long a matmul on matrix units takes. Its workgroups run in waves, and the last may be thin.

Times count a core's multiplications. The constants were fitted to timings on NVIDIA's driver.
"""

from collections.abc import Iterable

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.staged import Matrix
from cera_wgpu.planning.problem import Problem
from cera_wgpu.runtime.capabilities import DeviceProfile

WAIT = 1e6  # for one step's loads, which the workgroups on a core sit out together
ENDS = 128  # starting and storing a tile take as long as this much of K
LAUNCH, PARTIAL_SUM = 8e6, 500  # of the kernel that adds up a split's parts
SHORTEST_SPLIT = 256
LARGE_TILE = 80 * 128  # outputs, from which a core has registers for only two workgroups


def is_fitted(device: DeviceProfile) -> bool:
    return device.registers is None and not device.cpu


def duration(problem: Problem, kernel: Matrix, splits: int, device: DeviceProfile) -> float:
    weights = len(problem.form.weights)
    area = kernel.tile_m * kernel.tile_n * weights
    resident = max(min(device.shared_bytes // kernel.workgroup_bytes, 2 if area >= LARGE_TILE else 3), 1)
    busiest = ceil_div(problem.tiles(kernel) * splits, device.cores)  # the workgroups of one core
    step = ceil_div(busiest, resident) * WAIT / kernel.tile_k + busiest * area
    partial_sums = splits * problem.batch * problem.m * problem.n * weights
    return (problem.k / splits + ENDS) * step + (splits > 1) * (
        LAUNCH + PARTIAL_SUM * partial_sums / device.cores
    )


def best_splits(problem: Problem, kernel: Matrix, device: DeviceProfile) -> int:
    """Tries those that give each core one, two or three workgroups."""
    if problem.form.whole_sums or kernel.arithmetic == "i8":
        return 1
    counts = (
        min(each * device.cores // problem.tiles(kernel), problem.k // SHORTEST_SPLIT) for each in range(4)
    )
    return min(
        (max(count, 1) for count in counts), key=lambda count: duration(problem, kernel, count, device)
    )


def quickest_first(problem: Problem, kernels: Iterable[Matrix], device: DeviceProfile) -> list[Matrix]:
    return sorted(kernels, key=lambda k: duration(problem, k, best_splits(problem, k, device), device))
