"""Softmax and argmax, along the last axis."""

from cera_wgpu.errors import ShapeError
from cera_wgpu.ops import checks
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning import rows
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Operand, Tensor


def softmax(x: Operand) -> Tensor:
    """exp(x) / sum(exp(x)) along the last axis."""
    result: Tensor = launch(_plan_softmax, (x,))
    return result


def argmax(x: Operand) -> Tensor:
    """The first place of the largest value along the last axis, as i32. A NaN is the largest, as in NumPy."""
    result: Tensor = launch(_plan_argmax, (x,))
    return result


def _plan_softmax(plan: Builder, x: View) -> View:
    checks.floats(x=x)
    if not x.shape:
        raise ShapeError("softmax needs an axis, got shape ()")
    return rows.softmax(plan, x)


def _plan_argmax(plan: Builder, x: View) -> View:
    checks.floats(x=x)
    if not x.shape or not x.shape[-1]:
        raise ShapeError(f"argmax needs a last axis that is not empty, got shape {x.shape}")
    return rows.argmax(plan, x)
