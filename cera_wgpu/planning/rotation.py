"""The matmuls of long prompts, in int8 on matrix units: see templates/matmul/rotate.wgsl."""

from dataclasses import replace
from functools import partial

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.helpers import RoundRotated
from cera_wgpu.kernels.matmul import Matmul
from cera_wgpu.kernels.staged import Matrix
from cera_wgpu.planning import rounding, waves
from cera_wgpu.planning.builder import Bindings, Builder
from cera_wgpu.planning.elementwise import workgroup_size
from cera_wgpu.planning.problem import Choice, Problem
from cera_wgpu.planning.registers import fitted
from cera_wgpu.planning.views import View
from cera_wgpu.runtime.capabilities import DeviceProfile

FORMATS = ("q4_0", "q4_k")
"""Those whose own error dwarfs what this adds, as tests/test_real_rotation.py checks."""
FEWEST_ROWS = 320  # that repay the pass over the weights
LONGEST_SUM = 1 << 17  # of products of bytes, in 32 bits


def doubles_the_rate(device: DeviceProfile) -> bool:
    """Units that take twice as many int8 values as f16 ones need the same time for both. RDNA 3's do not."""
    return bool(device.int8_matrix and device.matrix and device.int8_matrix.k > device.matrix.k)


def choose(problem: Problem, device: DeviceProfile) -> Choice[Matmul] | None:
    form, units = problem.form, device.int8_matrix
    if not (units and doubles_the_rate(device)) or problem.m < FEWEST_ROWS or problem.k > LONGEST_SUM:
        return None
    if form.batch_axes or any(w.format.name not in FORMATS for w in form.weights):
        return None
    side = 32 if device.cpu else 128
    kernel = Matrix(
        form,
        False,
        side,
        side // len(form.weights),
        64,
        buffers=1,
        groups_m=2,
        groups_n=2,
        groups_k=1,
        units=units,
    )
    others = [
        replace(kernel, tile_n=width // len(form.weights)) for width in (96, 160) if waves.is_fitted(device)
    ]
    # A deep tile leaves no room for a second workgroup on its core.
    deep = [
        replace(k, tile_k=128)
        for k in (kernel, *others)
        if problem.tiles(k) <= device.cores and not device.cpu
    ]
    kernels = waves.quickest_first(problem, [*deep, kernel, *others], device)
    found = next(fitted(kernels, partial(problem.suits, device=device), device), None)
    return Choice(found) if found else None


def rotated_x(plan: Builder, kernel: Matmul, x: View, norm: rounding.Norm | None) -> dict[str, int]:
    """Returns the kernel's bindings for x of shape (m, k)."""
    (m, k), parameters = x.shape, rounding.parameters_of(kernel, x, norm)
    values, scales = plan.scratch(rounding.patched_bytes(kernel, x)), plan.scratch(4 * m)
    width = workgroup_size(plan, min(ceil_div(k, 32 * 32) * 32, 512))
    rotate = RoundRotated(x=x.operand, stage="whole", width=width, norm=norm is not None)
    inputs = {"x": x, "norm": norm.weight} if norm else {"x": x}
    plan.launch(rotate, m, {**inputs, "scales": scales, "out": values}, parameters, work=16 * x.size)
    return {"x": values, "x_scales": scales}


def rotated_weight(plan: Builder, kernel: Matmul, name: str, w: View, constant: bool) -> dict[str, int]:
    """Returns the kernel's bindings for w of shape (n, k). A constant input's scales are found only once."""
    n, parameters, width = w.shape[0], rounding.parameters_of(kernel, w, None), workgroup_size(plan, 128)
    size, rounder = rounding.patched_bytes(kernel, w), partial(RoundRotated, x=w.operand, width=width)
    values, scales = plan.scratch(size), plan.scratch(4 * n)
    bindings: Bindings = {"x": w, "scales": scales, "out": values}
    memo = (w.slot, scales) if constant and plan.is_input(w) else None
    plan.launch(rounder(stage="measure"), n, bindings, parameters, memo=memo)
    plan.launch(rounder(stage="convert"), ceil_div(size, 32 * width), bindings, parameters, work=16 * w.size)
    return {name: values, f"{name}_scales": scales}
