"""The matmuls of a transformer layer, each group planned as one program so that steps can share kernels."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats.table import F32
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.linear import arrange, check_operands, plan_linear
from cera_wgpu.ops.swiglu import fusable, plan_gated
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import whole_rows
from cera_wgpu.planning.joined import multiply_joined
from cera_wgpu.planning.matmul import Options, multiply, spread
from cera_wgpu.planning.rounding import Norm
from cera_wgpu.planning.rows import rms_norm
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor


def normed_projections(
    x: Operand,
    norm: Operand,
    weights: Sequence[Operand],
    bias: "Operand | None" = None,
    *,
    eps: float = 1e-5,
    precision: str = "exact",
) -> Tensor:
    """Returns rms_norm(x, norm) times each matrix of `weights`, side by side, plus `bias`.

    The matrices are (N, K), in any formats. The result's last axis, like the bias, is the sum of their N.
    """
    if not weights:
        raise ShapeError("weights must hold one matrix or more")
    options = eps, checks.is_fast(precision)
    result: Tensor = launch(_plan_projections, (x, norm, bias, *weights), *options)
    return result


def gated_mlp(
    x: Operand,
    norm: Operand,
    gate: Operand,
    up: Operand,
    down: Operand,
    *,
    activation: str = "silu",
    residual: "Operand | None" = None,
    eps: float = 1e-5,
    precision: str = "exact",
) -> Tensor:
    """Returns down(act(gate(n)) * up(n)) + residual, where n is rms_norm(x, norm)."""
    if activation not in ("silu", "gelu"):
        raise FormatError(f"unknown activation {activation!r}; a gate takes 'silu' or 'gelu'")
    options = activation, eps, checks.is_fast(precision)
    result: Tensor = launch(_plan_mlp, (x, norm, gate, up, down, residual), *options)
    return result


def normed_gated(
    x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, *, activation: str, eps: float, precision: str
) -> Tensor:
    """Returns act(gate(n)) * up(n), where n is rms_norm(x, norm)."""
    result: Tensor = launch(
        plan_normed_gated, (x, norm, gate, up), activation, eps, checks.is_fast(precision)
    )
    return result


def check_norm(x: View, weight: View) -> None:
    checks.floats(x=x, gains=weight)
    if not x.shape or weight.shape != x.shape[-1:]:
        raise ShapeError(f"gains must have the shape of x's last axis, got {weight.shape} and {x.shape}")


def plan_normed_gated(
    plan: Builder, x: View, norm: View, gate: View, up: View, activation: str, eps: float, fast: bool
) -> View:
    """act(gate(n)) * up(n) of the normed x."""
    check_norm(x, norm)
    if not fusable(plan, gate, up):
        return plan_gated(plan, rms_norm(plan, x, norm, eps), gate, up, activation, fast)
    out, views = arrange(plan, x, {"gate": gate, "up": up})
    multiply(plan, views, Options(activation, fast, Norm(norm, eps)))
    return out


def _plan_projections(plan: Builder, x: View, norm: View, bias: View | None, *rest: Any) -> View:
    *weights, eps, fast = rest
    check_norm(x, norm)
    for w in weights:
        check_operands(x, {"w": w})
        if len(w.shape) != 2:
            raise ShapeError(f"each weight must have shape (N, K), got {w.shape}")
    ends = list(accumulate(w.shape[0] for w in weights))
    out = plan.tensor(F32, (*x.shape[:-1], ends[-1]))
    bias = checks.addend("bias", bias, out.shape)
    rows, options = whole_rows(plan, x), Options(fast=fast, norm=Norm(norm, eps))
    if len(weights) == 2 and multiply_joined(plan, out, rows, *weights, bias=bias, options=options):
        return out
    for w, end in zip(weights, ends):
        columns = -1, end - w.shape[0], end
        part, addend = out.slice(*columns).with_axis(0), bias and bias.slice(*columns).with_axis(0)
        multiply(plan, spread(plan, part, rows.with_axis(0), [w], bias=addend), options)
    return out


def _plan_mlp(
    plan: Builder,
    x: View,
    norm: View,
    gate: View,
    up: View,
    down: View,
    residual: View | None,
    activation: str,
    eps: float,
    fast: bool,
) -> View:
    hidden = plan_normed_gated(plan, x, norm, gate, up, activation, eps, fast)
    return plan_linear(plan, hidden, down, None, residual, None, fast)
