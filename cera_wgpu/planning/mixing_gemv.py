"""The plan of a few tokens' last matmul over experts, whose workgroups also mix the experts' results."""

from dataclasses import replace
from functools import partial

from cera_wgpu.kernels.base import ceil_div
from cera_wgpu.kernels.experts import MixingGemv
from cera_wgpu.kernels.operands import Epilogue, Form
from cera_wgpu.planning import defaults
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import power_of_two
from cera_wgpu.planning.experts import Routing
from cera_wgpu.planning.problem import Problem
from cera_wgpu.planning.registers import fitted
from cera_wgpu.planning.views import View, Views, addressing, named_strides

LONGEST_SUM = 4096  # beyond which the launch that it saves hardly counts


def multiply_and_mix(
    plan: Builder, views: Views, hidden: View, routing: Routing, w: View, fast: bool
) -> bool:
    """Fills `out` with `residual` plus the sum of each chosen expert's product times its share in `weights`.

    `hidden` is contiguous, of shape (tokens, choices, k). Returns False, and plans nothing, unless the pairs
    are few enough to go unsorted and one binding holds every expert.
    """
    (tokens, choices, k), n = hidden.shape, w.shape[1]
    whole = w.format.quantized and w.size and w.contiguous and not w.offset and not w.cut()
    if not whole or k > LONGEST_SUM or defaults.rows_an_expert(tokens * choices, routing.experts) > 1:
        return False
    residual, cached = views.get("residual"), routing.cached.get(w.slots)
    epilogue = Epilogue(residual=residual.format if residual else None)
    problem = Problem(Form(hidden.operand, (w.operand,), epilogue, batch_axes=1), 1, n, k, tokens, fast)
    suits = partial(problem.suits, device=plan.device)
    if not (kernel := next(fitted([_preferred(plan, problem, choices)], suits, plan.device), None)):
        return False
    bound = {**views, "x": hidden, "w": w}
    if cached:  # after the choice of kernel, so that a cache changes no bit of the result
        kernel = replace(kernel, form=replace(kernel.form, weights=(replace(w.operand, cached=True),)))
        bound["w_cache"] = cached
        if not suits(kernel):  # it failed to compile
            return False
    parameters = addressing(bound, 0) | {"n": n, "k": k, "experts": routing.experts, "places": routing.places}
    parameters |= {f"{name}_stride0": 0 for name in bound} | {"w_stride0": w.strides[0]}
    parameters |= {"x_row_stride": k, "x_k_stride": 1, "w_row_stride": w.strides[1]}
    parameters |= named_strides({name: views[name] for name in ("out", "residual") if name in views}, "mn")
    tiles = parameters["tiles_n"] = ceil_div(n, kernel.tile_n)
    plan.launch(kernel, tokens * tiles, bound, parameters, work=16 * hidden.size * n)
    return True


def _preferred(plan: Builder, problem: Problem, choices: int) -> MixingGemv:
    device = plan.device
    each = 2 if device.cpu else power_of_two(ceil_div(problem.k, 3 * 32))  # slices, for three trips at most
    columns = 2 if problem.batch * problem.n > 32 * device.full_grid else 1
    return MixingGemv(
        form=problem.form,
        split=False,
        rows=1,
        lanes=8,
        columns=columns,
        slices=min(each * power_of_two(choices), 64 // columns, device.threads // 8),
        unroll=1,
        rounding="inline" if problem.fast else "none",
        ahead=True,
        choices=choices,
    )
