"""The plan of one matmul by two weights in different formats, such as Q4_K_M's Q and K, and its V."""

from dataclasses import replace
from functools import partial

from cera_wgpu.kernels.few_row import FewRow
from cera_wgpu.kernels.short_matrix import ShortMatrix
from cera_wgpu.kernels.staged import Matrix
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.matmul import M, Options, choice_with_norm, form_of, launch_choice, may_fuse, spread
from cera_wgpu.planning.problem import Problem
from cera_wgpu.planning.registers import fitted
from cera_wgpu.planning.views import View

MANY_SUMS = 12  # of a few_row thread. With two formats as well, its registers halve the threads on a core.


def multiply_joined(
    plan: Builder, out: View, x: View, w: View, tail: View, *, bias: View | None, options: Options
) -> bool:
    """Fills out (m, n) with the normed x times the rows of w and then of `tail`, plus the bias.

    Returns False, and plans nothing, unless the kernel for a whole weight in w's format can do that.
    """
    assert options.norm
    plain = len(x.shape) == 2 and x.size and w.size and tail.size and w.format.quantized
    if not plain or not tail.format.quantized or any(v and v.cut() for v in (out, x, w, tail, bias)):
        return False
    (m, n), (first, k) = out.shape, w.shape
    views = spread(plan, out, x, [], bias=bias)
    views |= {name: v.with_axis(M, m) for name, v in (("w", w), ("tail", tail))}
    problem = Problem(form_of(views, options), m, n, k, 1, options.fast)
    choice = choice_with_norm(plan, problem) if may_fuse(options.norm.weight, n, w) else None
    if not choice or not isinstance(choice.kernel, FewRow | ShortMatrix | Matrix):
        return False
    kernel = replace(choice.kernel, form=replace(choice.kernel.form, tail=tail.operand))
    if kernel.arithmetic == "i8" or first % kernel.tile[1] or not kernel.fits(plan.device):
        return False
    if isinstance(kernel, FewRow) and kernel.rows * kernel.columns >= MANY_SUMS:
        return False
    other, suits = kernel.branches[1], partial(problem.suits, device=plan.device)
    if next(fitted([other], suits, plan.device), None) != other:  # the tail's format needs more registers
        return False
    # The kernel counts the tail's rows from w's first.
    places = {"tail_row": first, "tail_base": tail.base - first * tail.strides[0]}
    options = replace(options, parameters=options.parameters | places)
    return launch_choice(plan, problem, replace(choice, kernel=kernel), views, options)
