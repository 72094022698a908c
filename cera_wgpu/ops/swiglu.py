"""The gated matmul of a feed-forward block."""

from cera_wgpu.errors import ShapeError
from cera_wgpu.formats.layout import header
from cera_wgpu.formats.table import F32
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.ops.linear import arrange, plan_linear
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import map_into
from cera_wgpu.planning.long_sums import too_long
from cera_wgpu.planning.matmul import Options, multiply
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor


def swiglu(x: Operand, gate: Operand, up: Operand, *, precision: str = "exact") -> Tensor:
    """Returns silu(x @ gate.mT) * (x @ up.mT), with both matmuls in one kernel."""
    result: Tensor = launch(plan_gated, (x, gate, up), "silu", checks.is_fast(precision))
    return result


def fusable(plan: Builder, gate: View, up: View) -> bool:
    """One kernel steps through both weights alike, and holds both codebooks in shared memory."""
    checks.weights(gate=gate, up=up)
    if gate.shape != up.shape:
        raise ShapeError(f"gate and up must have one shape, got {gate.shape} and {up.shape}")
    codebook_bytes = len(header(gate.format)) + len(header(up.format))
    return gate.format.quantized == up.format.quantized and 2 * codebook_bytes <= plan.device.workgroup_bytes


def plan_gated(plan: Builder, x: View, gate: View, up: View, activation: str, fast: bool) -> View:
    if fusable(plan, gate, up) and not too_long(plan, gate):
        out, views = arrange(plan, x, {"gate": gate, "up": up})
        multiply(plan, views, Options(activation, fast))
        return out
    gated = plan_linear(plan, x, gate, None, None, activation, fast)
    raised = plan_linear(plan, x, up, None, None, None, fast)
    return map_into(plan, "multiply", plan.tensor(F32, gated.shape), gated, raised)
