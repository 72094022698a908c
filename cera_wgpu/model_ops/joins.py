"""What comes between a model's matmuls, each in one dispatch."""

from cera_wgpu.formats.table import F32
from cera_wgpu.kernels.functions import Call, Expression, version
from cera_wgpu.kernels.layers import AddNormed
from cera_wgpu.model_ops.buffers import in_one_binding
from cera_wgpu.ops.launch import launch
from cera_wgpu.planning.builder import Builder
from cera_wgpu.planning.elementwise import as_f32, evaluate, workgroup_size
from cera_wgpu.planning.views import View
from cera_wgpu.tensor import Tensor


def add_normed(x: Tensor, weight: Tensor, residual: Tensor, *, eps: float, scale: float = 1.0) -> Tensor:
    """Returns (residual + rms_norm(x, weight)) * scale. x and the residual have one shape."""
    result: Tensor = launch(_plan_add_normed, (x, weight, residual), eps, scale)
    return result


def grouped_norm(x: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    """Returns the RMS norm of each group of x's columns. `weight` has a row for each group."""
    result: Tensor = launch(_plan_grouped_norm, (x, weight), eps)
    return result


def gated(x: Tensor, gate: Tensor, function: str, residual: Tensor | None = None) -> Tensor:
    """Returns x * function(gate) + residual, for a function of lib/functions.wgsl."""
    result: Tensor = launch(_plan_gated, (x, gate, residual), function)
    return result


def scaled_tanh(x: Tensor, scale: float) -> Tensor:
    """Returns tanh(x) * scale."""
    result: Tensor = launch(_plan_tanh, (x,), scale)
    return result


def _plan_add_normed(plan: Builder, x: View, weight: View, residual: View, eps: float, scale: float) -> View:
    out = in_one_binding(plan.tensor(F32, x.shape))
    views = {"x": x, "weight": weight, "residual": residual}
    bindings = {name: as_f32(plan, view) for name, view in views.items()} | {"out": out}
    kernel = AddNormed(size=weight.size, width=workgroup_size(plan, 512))
    plan.launch(kernel, x.size // weight.size, bindings, {"eps": eps, "scale": scale}, work=x.size)
    return out


def _plan_grouped_norm(plan: Builder, x: View, weight: View, eps: float) -> View:
    out, (groups, size) = in_one_binding(plan.tensor(F32, x.shape)), weight.shape
    bindings = {"x": as_f32(plan, x), "weight": as_f32(plan, weight), "out": out}
    kernel = AddNormed(size=size, width=workgroup_size(plan, 512 if size > 1024 else 128), groups=groups)
    plan.launch(kernel, x.size // size, bindings, {"eps": eps}, work=x.size)
    return out


def _plan_gated(plan: Builder, x: View, gate: View, residual: View | None, function: str) -> View:
    inputs = [x, gate, residual] if residual else [x, gate]
    calls = [Call(version(function), (1,)), Call(version("multiply"), (0, len(inputs)))]
    if residual:
        calls.append(Call(version("add"), (2, 4)))
    return evaluate(plan, Expression(calls=tuple(calls)), plan.tensor(F32, x.shape), inputs)


def _plan_tanh(plan: Builder, x: View, scale: float) -> View:
    calls = Call(version("tanh"), (0,)), Call(version("multiply"), (1, 2))
    return evaluate(plan, Expression(("f32",), calls), plan.tensor(F32, x.shape), [x], [scale])
