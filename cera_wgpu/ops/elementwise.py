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


def contiguous(tensor: Tensor) -> Tensor:
    result: Tensor = launch(copied, (tensor,))
    return result
