"""x @ w.mT with a fused epilogue."""

from cera_wgpu.errors import ShapeError
from cera_wgpu.formats.table import F32
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.product import Options, multiply, spread
from cera_wgpu.planning.views import View, Views
from cera_wgpu.tensor import Operand, Tensor


def linear(
    x: Operand,
    w: Operand,
    bias: "Operand | None" = None,
    *,
    activation: str | None = None,
    residual: "Operand | None" = None,
    precision: str = "exact",
) -> Tensor:
    """act(x @ w.mT + bias) + residual, for x of shape (..., M, K) or (K,), and w (..., N, K) in any format.

    Each batch size of w equals x's or divides it: x's matrix i then uses w's i // ratio.
    """
    options = checks.known_activation(activation), checks.is_fast(precision)
    result: Tensor = launch(plan_linear, (x, w, bias, residual), *options)
    return result


def plan_linear(
    plan: Builder,
    x: View,
    w: View,
    bias: View | None,
    residual: View | None,
    activation: str | None,
    fast: bool,
) -> View:
    out, views = arrange(plan, x, {"w": w}, bias, residual)
    multiply(plan, views, Options(activation, fast))
    return out


def arrange(
    plan: Builder, x: View, weights: Views, bias: View | None = None, residual: View | None = None
) -> tuple[View, Views]:
    """Checks the operands of a product by the rules of `linear`. Gives the output, and the product's views."""
    checks.floats(x=x)
    checks.weights(**weights)
    name, w = next(iter(weights.items()))
    if not x.shape or len(w.shape) < 2:
        raise ShapeError(f"x needs shape (..., K) and {name} (..., N, K), got {x.shape} and {w.shape}")
    for label, view in weights.items():
        checks.blocks_along(view, -1, label, "pass it without .T")
    if x.shape[-1] != w.shape[-1]:
        raise ShapeError(f"x of shape {x.shape} and {name} of shape {w.shape} differ in K, their last axis")
    missing = max(len(x.shape), 2) - len(w.shape)
    batch = (1,) * missing + w.shape[:-2]
    if missing < 0 or any(
        ours != theirs and (not ours or theirs % ours) for ours, theirs in zip(batch, x.shape)
    ):
        raise ShapeError(
            f"each batch size of {name} must divide that of x, got {w.shape} and {x.shape}; matmul broadcasts both"
        )

    out = plan.tensor(F32, (*x.shape[:-1], w.shape[-2]))
    rows = [out, x, checks.addend("bias", bias, out.shape), checks.addend("residual", residual, out.shape)]
    if len(x.shape) == 1:
        rows = [view and view.with_axis(0) for view in rows]
    matrices = [view.broadcast((*batch, *w.shape[-2:])) for view in weights.values()]
    for axis in reversed(range(len(batch))):
        if 1 < batch[axis] < x.shape[axis]:  # a group of x's matrices shares each of w's
            rows = [view and view.split(axis, batch[axis]) for view in rows]
            matrices = [view.with_axis(axis + 1) for view in matrices]
    assert rows[0] and rows[1]
    return out, spread(plan, rows[0], rows[1], matrices, bias=rows[2], residual=rows[3])
