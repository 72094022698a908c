"""RMS norm, alone and ahead of a product."""

from cera_wgpu.errors import ShapeError
from cera_wgpu.formats.table import F32
from cera_wgpu.nn.checks import amount
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.linear import arrange, plan_linear
from cera_wgpu.ops.swiglu import fusable, plan_swiglu
from cera_wgpu.planning import rows
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.product import Options, applies_norm, multiply
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor


def rms_norm(x: Operand, gains: Operand, *, eps: float = 1e-5) -> Tensor:
    """x / sqrt(mean(x²) + eps) * gains, along the last axis."""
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
    """linear(rms_norm(x, gains), w, bias). For one row in fast precision, that can be one dispatch."""
    result: Tensor = launch(_plan_linear, (x, gains, w, bias), amount("eps", eps), checks.is_fast(precision))
    return result


def normed_swiglu(
    x: Operand, gains: Operand, gate: Operand, up: Operand, *, eps: float = 1e-5, precision: str = "exact"
) -> Tensor:
    """swiglu(rms_norm(x, gains), gate, up). For one row in fast precision, that can be one dispatch."""
    result: Tensor = launch(_plan_swiglu, (x, gains, gate, up), amount("eps", eps), checks.is_fast(precision))
    return result


def _one_row(x: View, gains: View, w: View | None = None) -> bool:
    """Checks the norm's operands. True if a product with w might apply the norm itself."""
    checks.floats(x=x, gains=gains)
    if not x.shape or gains.shape != x.shape[-1:]:
        raise ShapeError(f"gains must have the shape of x's last axis, got {gains.shape} and {x.shape}")
    plain = gains.format is F32 and len(gains.slots) == 1
    return w is not None and len(w.shape) == 2 and x.size == gains.size and plain


def _plan_norm(plan: Builder, x: View, gains: View, eps: float) -> View:
    _one_row(x, gains)
    return rows.rms_norm(plan, x, gains, eps)


def _plan_linear(
    plan: Builder, x: View, gains: View, w: View, bias: View | None, eps: float, fast: bool
) -> View:
    if _one_row(x, gains, w):
        out, views = arrange(plan, x, {"w": w}, bias)
        if applies_norm(plan, views, options := Options(None, fast, gains, parameters={"eps": eps})):
            multiply(plan, views, options)
            return out
    return plan_linear(plan, rows.rms_norm(plan, x, gains, eps), w, bias, None, None, fast)


def _plan_swiglu(plan: Builder, x: View, gains: View, gate: View, up: View, eps: float, fast: bool) -> View:
    if _one_row(x, gains, gate) and fusable(plan, gate, up):
        out, views = arrange(plan, x, {"gate": gate, "up": up})
        if applies_norm(plan, views, options := Options("silu", fast, gains, parameters={"eps": eps})):
            multiply(plan, views, options)
            return out
    return plan_swiglu(plan, rows.rms_norm(plan, x, gains, eps), gate, up, fast)
