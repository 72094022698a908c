"""Tensor's + and *, and the copy that a reshape can need."""

from cera_wgpu.formats.table import F32
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import copied, map_into
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor


def combine(operation: str, a: Operand, b: Operand) -> Tensor:
    result: Tensor = launch(_plan, (a, b), operation)
    return result


def _plan(plan: Builder, a: View, b: View, operation: str) -> View:
    checks.floats(**{"the first operand": a, "the second operand": b})
    return map_into(plan, operation, plan.tensor(F32, checks.broadcast("the shapes", a.shape, b.shape)), a, b)


def packed(tensor: Tensor) -> Tensor:
    """Returns a copy that fills a storage of its own, in row-major order if its blocks allow."""
    if tensor._layout.block_axis != -1:
        axes = tensor._layout.blocks_last
        return packed(tensor.transpose(axes)).transpose(axes)
    copy: Tensor = launch(copied, (tensor,))
    return copy._view(copy._layout._replace(from_host=tensor._layout.from_host))
