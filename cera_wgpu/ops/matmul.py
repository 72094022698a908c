"""Matrix multiplication, by NumPy's rules."""

from cera_wgpu.errors import FormatError, ShapeError
from cera_wgpu.formats.table import F32
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.long_sums import multiply_any
from cera_wgpu.planning.matmul import Options
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor


def matmul(a: Operand, b: Operand, *, precision: str = "exact") -> Tensor:
    """Returns a @ b, with 1-D operands and batch broadcasting. One may be quantized along the summed axis."""
    result: Tensor = launch(_plan, (a, b), checks.is_fast(precision))
    return result


def _plan(plan: Builder, a: View, b: View, fast: bool) -> View:
    checks.weights(a=a, b=b)
    if not a.shape or not b.shape:
        raise ShapeError(f"matmul needs one axis or more, got shapes {a.shape} and {b.shape}")
    if a.format.quantized and b.format.quantized:
        raise FormatError(f"only one operand can be quantized, got {a.format} and {b.format}")
    checks.blocks_along(a, -1, "a", "write w @ x, without .T")
    checks.blocks_along(b, -min(len(b.shape), 2), "b", "write x @ w.T, or linear(x, w)")
    x = a if len(a.shape) > 1 else a.with_axis(0)
    w = b.swapped(-1, -2) if len(b.shape) > 1 else b.with_axis(0)
    if x.shape[-1] != w.shape[-1]:
        raise ShapeError(
            f"cannot multiply shapes {a.shape} and {b.shape}: {x.shape[-1]} is not {w.shape[-1]}"
        )
    batch = checks.broadcast(f"the batches of {a.shape} and {b.shape}", x.shape[:-2], w.shape[:-2])
    out = plan.tensor(F32, (*batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ())))
    multiply_any(plan, out.reshaped(*batch, x.shape[-2], w.shape[-2]), x, w, Options(fast=fast))
    return out
