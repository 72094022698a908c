"""The matmul of a mixture of experts, in which each row names its own matrix."""

from cera_wgpu.errors import ShapeError
from cera_wgpu.formats import host
from cera_wgpu.formats.table import F32
from cera_wgpu.ops import checks
from cera_wgpu.ops.arguments import indices_in
from cera_wgpu.ops.launch import device_of, launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.experts import Routing, in_rows, multiply_experts, token_ranges
from cera_wgpu.planning.matmul import Options
from cera_wgpu.planning.views import View, Views
from cera_wgpu.tensor import Operand, Tensor


def expert_linear(
    x: Operand, w: Operand, ids: Operand, bias: "Operand | None" = None, *, precision: str = "exact"
) -> Tensor:
    """Returns an (M, k, N) Tensor whose row (m, j) is x's row times expert `ids[m, j]`, plus its bias.

    w has shape (E, N, K) in any format, ids (M, k), x (M, K) or (M, k, K), and bias (E, N). A host id out of
    range raises, and one in a Tensor gives a row of NaN.
    """
    chosen = expert_ids(ids, w, x, bias)
    result: Tensor = launch(_plan, (x, w, chosen, bias), checks.is_fast(precision))
    return result


def expert_ids(ids: Operand, w: Operand, *others: object) -> Tensor:
    """Returns the ids of w's experts as an i32 Tensor, on the device of the operands."""
    shape = w.shape if isinstance(w, Tensor) else host.numbers(w).shape
    if len(shape) != 3 or not shape[0]:
        raise ShapeError(f"the experts need shape (E, N, K) with E of 1 or more, got {shape}")
    return indices_in(ids, range(shape[0]), f"{shape[0]} experts", device_of([ids, w, *others]))


def check_experts(shape: tuple[int | None, ...], **weights: View) -> None:
    """Checks weights against a shape (E, N, K), where None stands for any size."""
    checks.weights(**weights)
    for name, w in weights.items():
        if len(w.shape) != 3 or any(size not in (None, own) for size, own in zip(shape, w.shape)):
            wanted = ", ".join(axis if size is None else str(size) for axis, size in zip("ENK", shape))
            raise ShapeError(f"{name} must have shape ({wanted}), got {w.shape}")
        checks.blocks_along(w, -1, name, "pass it without .T")


def biases_of(w: View, **biases: View | None) -> Views:
    """Those that are given, with a row for each of w's experts."""
    return {name: view for name, bias in biases.items() if (view := checks.addend(name, bias, w.shape[:2]))}


def _plan(plan: Builder, x: View, w: View, ids: View, bias: View | None, fast: bool) -> View:
    checks.floats(x=x)
    if len(ids.shape) != 2 or x.shape[:-1] not in (ids.shape, ids.shape[:1]):
        raise ShapeError(f"ids need shape (M, k) and x (M, K) or (M, k, K), got {ids.shape} and {x.shape}")
    check_experts((None, None, x.shape[-1]), w=w)
    (experts, n, k), biases = w.shape, biases_of(w, bias=bias)
    out = plan.tensor(F32, (*ids.shape, n))
    if not out.size:
        return out
    x, ids = in_rows(plan, x), in_rows(plan, ids)
    for start, stop in token_ranges(plan, (ids, x, out), max(n, k)):
        some_ids, rows, results = (view.slice(0, start, stop) for view in (ids, x, out))
        multiply_experts(
            plan, results, rows, Routing(some_ids, experts), {"w": w}, biases, Options(fast=fast)
        )
    return out
