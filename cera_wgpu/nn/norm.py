"""RMS norm, alone and ahead of a matmul."""

from itertools import accumulate

from cera_wgpu.errors import ShapeError
from cera_wgpu.formats.table import F32
from cera_wgpu.nn.checks import amount
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.linear import arrange, check_operands, plan_linear
from cera_wgpu.ops.swiglu import fusable, plan_gated
from cera_wgpu.planning import rows
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.product import Options, applies_norm, multiply, spread
from cera_wgpu.planning.views import View, Views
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


def _check_norm(x: View, weight: View) -> None:
    checks.floats(x=x, gains=weight)
    if not x.shape or weight.shape != x.shape[-1:]:
        raise ShapeError(f"gains must have the shape of x's last axis, got {weight.shape} and {x.shape}")


def _plan_norm(plan: Builder, x: View, weight: View, eps: float) -> View:
    _check_norm(x, weight)
    return rows.rms_norm(plan, x, weight, eps)


def _may_fuse(x: View, norm: View, *weights: View) -> bool:
    """Whether the matmul kernels can read these operands of a norm."""
    _check_norm(x, norm)
    plain = norm.format is F32 and norm.operand.kind == "aligned" and not norm.cut() and not norm.base
    return plain and x.size == norm.size > 0 and all(w and len(w.shape) == 2 for w in weights)


def _plan_linear(
    plan: Builder, x: View, norm: View, w: View, bias: View | None, eps: float, fast: bool
) -> View:
    if _may_fuse(x, norm, w):
        return plan_normed_projections(plan, x, norm, [w], bias, eps, fast)
    return plan_linear(plan, rows.rms_norm(plan, x, norm, eps), w, bias, None, None, fast)


def plan_normed_projections(
    plan: Builder, x: View, norm: View, weights: list[View], bias: View | None, eps: float, fast: bool
) -> View:
    """The normed x times each matrix, side by side."""
    fuse = _may_fuse(x, norm, *weights)
    for w in weights:
        check_operands(x, {"w": w})
        if len(w.shape) != 2:
            raise ShapeError(f"each weight must have shape (N, K), got {w.shape}")
    ends = list(accumulate(w.shape[0] for w in weights))
    out = plan.tensor(F32, (*x.shape[:-1], ends[-1]))
    bias = checks.addend("bias", bias, out.shape)

    def matmuls(x: View) -> list[Views]:
        result = []
        for w, end in zip(weights, ends):
            columns = [view and view.slice(-1, end - w.shape[0], end).with_axis(0) for view in (out, bias)]
            assert columns[0]
            result.append(spread(plan, columns[0], x.with_axis(0), [w], bias=columns[1]))
        return result

    options = Options(None, fast, norm, parameters={"eps": eps})
    planned = matmuls(x) if fuse else []
    if not fuse or not all(applies_norm(plan, views, options) for views in planned):
        planned, options = matmuls(rows.rms_norm(plan, x, norm, eps)), Options(None, fast)
    for views in planned:
        multiply(plan, views, options)
    return out


def plan_normed_gated(
    plan: Builder, x: View, norm: View, gate: View, up: View, activation: str, eps: float, fast: bool
) -> View:
    """act(gate(n)) * up(n) of the normed x."""
    if _may_fuse(x, norm, gate) and fusable(plan, gate, up):
        out, views = arrange(plan, x, {"gate": gate, "up": up})
        if applies_norm(plan, views, options := Options(activation, fast, norm, parameters={"eps": eps})):
            multiply(plan, views, options)
            return out
    return plan_gated(plan, rows.rms_norm(plan, x, norm, eps), gate, up, activation, fast)
