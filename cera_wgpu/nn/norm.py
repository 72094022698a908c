"""RMS norm, alone and ahead of a matmul."""

from cera_wgpu.model_ops.fused import check_norm, plan_normed_gated
from cera_wgpu.nn.checks import amount
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.linear import arrange
from cera_wgpu.planning import rows
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.matmul import Options, multiply
from cera_wgpu.planning.rounding import Norm
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor


def rms_norm(x: Operand, gains: Operand, *, eps: float = 1e-5) -> Tensor:
    """Returns x / sqrt(mean(x²) + eps) * gains, along the last axis."""
    result: Tensor = launch(_plan_norm, (x, gains), amount("eps", eps))
    return result


def normed_linear(
    x: Operand,
    gains: Operand,
    w: Operand,
    bias: "Operand | None" = None,
    *,
    eps: float = 1e-5,
    precision: str = "exact",
) -> Tensor:
    """Returns linear(rms_norm(x, gains), w, bias). In fast precision, the norm can share a dispatch."""
    result: Tensor = launch(_plan_linear, (x, gains, w, bias), amount("eps", eps), checks.is_fast(precision))
    return result


def normed_swiglu(
    x: Operand, gains: Operand, gate: Operand, up: Operand, *, eps: float = 1e-5, precision: str = "exact"
) -> Tensor:
    """Returns swiglu(rms_norm(x, gains), gate, up). In fast precision, the norm can share a dispatch."""
    options = "silu", amount("eps", eps), checks.is_fast(precision)
    result: Tensor = launch(plan_normed_gated, (x, gains, gate, up), *options)
    return result


def _plan_norm(plan: Builder, x: View, weight: View, eps: float) -> View:
    check_norm(x, weight)
    return rows.rms_norm(plan, x, weight, eps)


def _plan_linear(
    plan: Builder, x: View, norm: View, w: View, bias: View | None, eps: float, fast: bool
) -> View:
    check_norm(x, norm)
    out, views = arrange(plan, x, {"w": w}, bias)
    multiply(plan, views, Options(fast=fast, norm=Norm(norm, eps)))
    return out
