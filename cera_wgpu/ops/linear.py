"""x @ w.mT with a fused epilogue."""

from cera_wgpu.errors import ShapeError
from cera_wgpu.formats.table import F32
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.long_sums import multiply_any
from cera_wgpu.planning.matmul import Options, spread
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
    """Returns act(x @ w.mT + bias) + residual.

    x has shape (..., M, K) or (K,), and w (..., N, K) in any format. Each batch size of w equals x's or
    divides it: x's matrix i then uses w's i // ratio.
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
    out, rows, (matrix,) = _aligned(plan, x, {"w": w}, bias, residual)
    multiply_any(plan, w=matrix, options=Options(activation, fast), **rows)
    return out


def arrange(
    plan: Builder, x: View, weights: Views, bias: View | None = None, residual: View | None = None
) -> tuple[View, Views]:
    """Checks a matmul's operands by the rules of `linear`. Gives the output, and the matmul's views."""
    out, rows, matrices = _aligned(plan, x, weights, bias, residual)
    return out, spread(plan, weights=matrices, **rows)


def check_operands(x: View, weights: Views) -> None:
    """Checks that x and weights of one shape can be summed along their last axes."""
    checks.floats(x=x)
    checks.weights(**weights)
    name, w = next(iter(weights.items()))
    if not x.shape or len(w.shape) < 2:
        raise ShapeError(f"x needs shape (..., K) and {name} (..., N, K), got {x.shape} and {w.shape}")
    for label, view in weights.items():
        checks.blocks_along(view, -1, label, "pass it without .T")
    if x.shape[-1] != w.shape[-1]:
        raise ShapeError(f"x of shape {x.shape} and {name} of shape {w.shape} differ in K, their last axis")


def _aligned(
    plan: Builder, x: View, weights: Views, bias: View | None, residual: View | None
) -> tuple[View, Views, list[View]]:
    """The output, the views that have x's rows, and the weights, with batches that broadcast as in NumPy."""
    check_operands(x, weights)
    name, w = next(iter(weights.items()))
    missing = max(len(x.shape), 2) - len(w.shape)
    batch = (1,) * missing + w.shape[:-2]
    if missing < 0 or any(
        ours != theirs and (not ours or theirs % ours) for ours, theirs in zip(batch, x.shape)
    ):
        raise ShapeError(
            f"each batch size of {name} must divide that of x, got {w.shape} and {x.shape}; "
            "matmul broadcasts both"
        )

    out = plan.tensor(F32, (*x.shape[:-1], w.shape[-2]))
    rows = {"out": out, "x": x}
    for label, given in ("bias", bias), ("residual", residual):
        if addend := checks.addend(label, given, out.shape):
            rows[label] = addend
    if len(x.shape) == 1:
        rows = {label: view.with_axis(0) for label, view in rows.items()}
    matrices = [view.broadcast((*batch, *w.shape[-2:])) for view in weights.values()]
    for axis in reversed(range(len(batch))):
        if 1 < batch[axis] < x.shape[axis]:  # a group of x's matrices shares each of w's
            rows = {label: view.split(axis, batch[axis]) for label, view in rows.items()}
            matrices = [view.with_axis(axis + 1) for view in matrices]
    return out, rows, matrices
